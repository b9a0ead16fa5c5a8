//! Judging a session's lanes, at moments that a real network seldom gives.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use tautline_transport::{
    Address, Arm, Busy, Device, Frame, Identity, Loss, LossKind, PROVIDERS, PeerId, Route, Sink,
    Transport, Wait,
};

use super::health::{CHECK_GAP, GRACE};
use super::lane::Lane;
use super::links::{Link, Member};
use super::session::Session;

/// A link for checks that need nothing of it.
struct Inert;

impl Transport for Inert {
    fn reaches(&self, _: &Address) -> bool {
        false
    }
    fn connect(&mut self, _: PeerId, _: &Address, _: &Address) -> Result<(), Loss> {
        unreachable!()
    }
    fn disconnect(&mut self, _: PeerId) {}
    fn route(&self, _: PeerId) -> Route {
        unreachable!()
    }
    fn try_send(&mut self, _: PeerId, _: Frame<'_>, _: bool) -> Result<(), Busy> {
        Err(Busy)
    }
    fn poll(&mut self, _: &mut impl Sink) -> bool {
        false
    }
    fn is_flushed(&mut self, _: PeerId) -> bool {
        true
    }
}

impl Wait for Inert {
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }
    fn arm(&mut self) -> Arm {
        Arm::Sleep(None)
    }
}

tautline_transport::no_rma!(Inert);

const START: Duration = Duration::from_secs(100);

/// Two lanes that have just answered, of which the first is the main one and has just become suspect.
fn troubled() -> Session {
    let mut session = Session::new(Address::new(Identity::generate().unwrap()), 1, START);
    for id in 0..2 {
        let mut lane = Lane::new(PeerId(id), 0, START);
        (lane.has_joined, lane.answered) = (true, Some(START));
        session.lanes.push(lane);
    }
    (session.main, session.answered) = (Some(PeerId(0)), Some(START));
    session.lanes[0].suspect = Some(START);
    session
}

#[test]
fn a_lane_that_answered_just_as_another_fell_under_suspicion_is_asked_again() {
    let mut session = troubled();
    let member = Member {
        link: Inert,
        spec: &PROVIDERS[0],
        device: Device::default(),
        iface_address: Vec::new(),
    };
    let mut links = Link::all(vec![member], &session.address);
    session.check(&mut links, START + CHECK_GAP);
    assert!(session.lanes[1].owes_probe && session.lanes[0].condemned.is_none());
    session.lanes[1].was_heard = true;
    session.check(&mut links, START + 2 * CHECK_GAP);
    session.check(&mut links, START + 3 * CHECK_GAP);
    assert!(session.lanes[0].condemned.is_some());
}

/// When a session whose second lane is closed at the start ends, if calls are refused for so long.
fn exit_after(refusing: Duration) -> Option<Duration> {
    let mut session = troubled();
    let mut lane = session.lanes.remove(1);
    lane.loss = Some(Loss::exited());
    session.bury(&lane, START);
    (lane.answered, lane.has_joined) = (None, false);
    lane.loss = Some(Loss::new(LossKind::Refused, ""));
    (0..200).map(|checks| checks * CHECK_GAP).find(|&time| {
        if time < refusing {
            session.bury(&lane, START + time);
        }
        session.judge(START + time, Duration::MAX);
        session.loss.as_ref().map(|loss| loss.kind) == Some(LossKind::Exited)
    })
}

#[test]
fn a_close_beside_a_suspect_lane_is_an_exit_only_if_refusals_last() {
    assert_eq!(exit_after(Duration::ZERO), None);
    assert_eq!(exit_after(GRACE / 2), None);
    assert_eq!(exit_after(Duration::MAX), Some(GRACE));
}
