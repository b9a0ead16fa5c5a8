//! Commands for the target queue, which manages portals.

use tautline_transport::OpenError;
use zerocopy::IntoBytes;

use super::commands::{CommandQueue, size_code};
use super::events::EventQueue;
use super::nic::Portal;
use super::spec::{
    Code, CommandType, EventType, List, ListChange, MatchId, PortalState, StateChange, TargetOpcode,
};

fn change(opcode: TargetOpcode, portal: &Portal) -> ListChange {
    ListChange::new()
        .with_kind(CommandType::TARGET)
        .with_size_code(size_code(ListChange::SIZE))
        .with_opcode(opcode)
        .with_list(List::PRIORITY)
        .with_portal(portal.number)
}

/// The start of a command that appends a buffer, for whole messages from anyone who knows `key`.
pub fn append(portal: &Portal, key: u64) -> ListChange {
    change(TargetOpcode::APPEND, portal)
        .with_match_id(MatchId::ANY)
        .with_match_bits(key)
        .with_restart(true)
        .with_no_truncate(true)
        .with_relaxed_body(true)
}

pub fn unlink(portal: &Portal, buffer: u16) -> ListChange {
    change(TargetOpcode::UNLINK, portal).with_buffer(buffer)
}

/// Opens a portal to the fabric, and waits until that and the appends before it have been done.
pub fn enable(
    portal: &Portal,
    target: &mut CommandQueue,
    events: &mut EventQueue,
) -> Result<(), OpenError> {
    let command = StateChange::new()
        .with_kind(CommandType::TARGET)
        .with_size_code(size_code(StateChange::SIZE))
        .with_opcode(TargetOpcode::SET_STATE)
        .with_state(PortalState::ENABLED)
        .with_portal(portal.number);
    // SAFETY: the command names no memory. If it is not queued, the wait fails.
    let _ = unsafe { target.push(command.as_bytes()) };
    target.ring_doorbell();
    let ending = events.wait(|report| {
        let is_trouble = matches!(report.kind, EventType::LINK | EventType::COMMAND_FAILURE);
        let ends =
            report.kind == EventType::STATE_CHANGE || (is_trouble && report.code != Code::OK);
        ends.then_some(report.code)
    });
    match ending {
        Some(Code::OK) => Ok(()),
        Some(code) => Err(OpenError(refusal(code))),
        None => Err(OpenError(SILENT.into())),
    }
}

/// Explains a command that the NIC would not carry out.
pub fn refusal(code: Code) -> String {
    match code {
        Code::NO_SPACE => "the Slingshot NIC has no list entries left for receive buffers; raise \
                           the job's quota with srun --network=def_les"
            .into(),
        _ => format!("the Slingshot NIC rejected a command with {code:?}; use the cxi provider"),
    }
}

/// Explains a wait that did not end.
pub const SILENT: &str = "the Slingshot NIC has stopped answering; see the kernel's log";
