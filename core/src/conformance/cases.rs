//! The list of cases.

use super::side::{Check, Side};
use super::{flow, matching, one_sided, regions, transfers, waiting};
use crate::{Caps, Transport, Wait};

/// Both sides call a case's function, and one of them is the [active](Side::active) one.
pub(super) struct Case<T: Transport> {
    pub name: &'static str,
    /// What the provider must offer, and what of that it must do by itself.
    pub needs: Caps,
    pub native: Caps,
    pub wait: Wait,
    /// Whether it leaves the two sides disconnected.
    pub parts: bool,
    pub run: fn(&mut Side<T>) -> Check,
}

/// A GPU is looked for only on request, so its case is listed only if `offered` has it.
pub(super) fn all<T: Transport>(offered: Caps) -> Vec<Case<T>> {
    let case = |name, needs, run| Case {
        name,
        needs: needs | Caps::MSG,
        native: Caps::NONE,
        wait: Wait::Adaptive,
        parts: false,
        run,
    };
    let (tagged, rma, atomic) = (Caps::TAGGED, Caps::RMA, Caps::ATOMIC);
    let mut all = vec![
        #[cfg(feature = "cuda")]
        case(
            "gpu-memory",
            tagged | rma | Caps::HMEM,
            super::gpu::transfers,
        ),
        case("untagged", Caps::MSG, transfers::untagged),
        case("tagged-expected", tagged, transfers::expected),
        case("tagged-unexpected", tagged, transfers::unexpected),
        case("ordering", tagged, matching::ordering),
        case("tag-masks", tagged, matching::masks),
        case("tag-spaces", tagged, matching::spaces),
        case("directed-receive", Caps::DIRECTED_RECV, matching::directed),
        case("probe-and-claim", tagged, matching::probe_and_claim),
        case("truncation", tagged, transfers::truncation),
        case("vectored", tagged, transfers::vectored),
        case("immediate-data", tagged, transfers::immediate_data),
        case("library-buffers", tagged, transfers::library_buffers),
        case("self-send", tagged, transfers::to_self),
        case("completion-levels", tagged, flow::levels),
        case("try-send", tagged, flow::try_send),
        case("back-pressure", tagged, flow::back_pressure),
        case("batching", tagged, flow::batching),
        case("both-ways-at-once", tagged, flow::both_ways),
        case("cancel", tagged, flow::cancel),
        case("timeouts", tagged, waiting::timeouts),
        case("events", tagged, waiting::events),
        case("wait-fd", Caps::WAIT_FD, waiting::descriptor),
        case("put-and-get", rma, one_sided::put_and_get),
        case("window-first-use", rma, one_sided::first_use),
        case("put-notify", rma, one_sided::notify),
        case("regions", rma, regions::own_memory),
        case("pieces", rma, regions::pieces),
        case("flush", rma, one_sided::flush),
        case("window-denials", rma | atomic, one_sided::denials),
        case("window-revocation", rma, one_sided::revocation),
        case("atomics-32", atomic, one_sided::atomics::<T, u32>),
        case("atomics-64", atomic, one_sided::atomics::<T, u64>),
        case("atomics-contended", atomic, one_sided::contention),
        Case {
            native: rma | Caps::KERNEL_BYPASS,
            ..case("idle-target", rma, one_sided::idle_target)
        },
        Case {
            wait: Wait::Block,
            ..case("wait-block", tagged, waiting::ping_pong)
        },
        Case {
            wait: Wait::Spin,
            ..case("wait-spin", tagged, waiting::ping_pong)
        },
        Case {
            wait: Wait::Spin,
            parts: true,
            ..case("disconnect", tagged, flow::disconnect)
        },
    ];
    all.retain(|case| offered.contains(case.needs.intersection(Caps::HMEM)));
    all
}
