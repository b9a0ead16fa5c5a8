use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::{Delivery, Hello, Liveness, Manager, Outcome, Pulse, StateMachine, Step};
use crate::{Address, Identity, LossKind, PROVIDERS, Setup};

const SILENCE: Duration = Duration::from_secs(40);
const INTERVAL: Duration = Duration::from_millis(200);

/// An endpoint with one peer, which treats hellos as a link does.
struct End {
    address: Address,
    manager: Manager,
    machine: Option<StateMachine>,
}

impl End {
    fn new(id: u64, delivery: Delivery) -> Self {
        let identity = Identity {
            id,
            secret: !id,
            host: [0; 6],
        };
        let setup = Setup {
            spec: &PROVIDERS[0],
            device: Default::default(),
            identity,
            sleeps: false,
            ports: None,
            silence: SILENCE,
            clock: Default::default(),
        };
        Self {
            address: Address::new(identity),
            manager: Manager::new(&setup, delivery),
            machine: None,
        }
    }

    fn call(&mut self, to: Address) {
        self.machine = Some(self.manager.connect(&to, &self.address));
    }

    fn say(&mut self, now: Duration) -> Option<Hello> {
        let mut said = None;
        let keep = |hello| {
            said = Some(hello);
            Ok::<_, ()>(())
        };
        self.machine
            .as_mut()?
            .transmit(&self.manager, now, keep)
            .unwrap();
        said
    }

    fn hear(&mut self, hello: &Hello) -> Outcome {
        if let (None, Some(caller)) = (&self.machine, self.manager.caller(hello)) {
            self.machine = Some(self.manager.accept(&caller));
        }
        let machine = self.machine.as_mut();
        machine.map_or(Outcome::Foreign, |machine| {
            machine.receive(&self.manager, hello)
        })
    }

    fn epochs(&self) -> Option<(u64, u64)> {
        let open = self
            .machine
            .as_ref()
            .filter(|it| it.is_open() && !it.is_over())?;
        Some((open.epoch(), open.peer_epoch()?))
    }
}

fn pair(delivery: Delivery) -> [End; 2] {
    [1, 2].map(|id| End::new(id, delivery))
}

#[test]
fn calls_and_reconnects_end_in_one_connection_whatever_happens_to_packets() {
    for seed in 0..2000 {
        let (mut rng, mut ends) = (fastrand::Rng::with_seed(seed), pair(Delivery::Packets));
        let addresses = [ends[1].address, ends[0].address];
        let mut flying: Vec<(usize, Hello)> = Vec::new();
        for step in 0..1500 {
            let (now, side, is_rough) =
                (Duration::from_millis(10 * step), rng.usize(..2), step < 200);
            let end = &mut ends[side];
            let closes = is_rough && rng.u8(..30) == 0;
            if let Some(over) = end.machine.take_if(|it| closes || it.is_over()) {
                flying.push((1 - side, end.manager.close(&over)));
            }
            match &mut end.machine {
                None if side == 0 || rng.bool() => end.call(addresses[side]),
                Some(machine) => {
                    let is_quiet = machine.watch(&end.manager, now, INTERVAL);
                    if is_quiet {
                        machine.probe();
                    }
                }
                None => {}
            }
            flying.extend(end.say(now).map(|hello| (1 - side, hello)));
            if !flying.is_empty() {
                let (to, hello) = flying.swap_remove(rng.usize(..flying.len()));
                match rng.u8(..4) {
                    0 if is_rough => continue,
                    1 if is_rough => flying.push((to, hello)),
                    _ => {}
                }
                if ends[to].hear(&hello) == Outcome::Foreign {
                    flying.extend(hello.denial().map(|denial| (1 - to, denial)));
                }
            }
        }
        let (ours, theirs) = ends[0].epochs().unwrap_or_else(|| panic!("seed {seed}"));
        assert_eq!(ends[1].epochs(), Some((theirs, ours)), "seed {seed}");
    }
}

#[test]
fn a_wrong_secret_is_refused_and_learns_nothing() {
    let [mut caller, mut called] = pair(Delivery::Stream);
    let mut identity = called.address.identity();
    identity.secret ^= 1 << 63;
    caller.call(Address::new(identity));
    let request = caller.say(Duration::ZERO).unwrap();
    assert_eq!(called.hear(&request), Outcome::Foreign);

    let denial = request.denial().unwrap();
    assert_eq!(
        (denial.secret.get(), denial.address),
        (0, [0; Address::SIZE])
    );
    assert_eq!(caller.hear(&denial), Outcome::Taken);
    let machine = caller.machine.as_mut().unwrap();
    assert_eq!(
        machine.report().map(|loss| loss.kind),
        Some(LossKind::Refused)
    );
    assert!(machine.report().is_none());
}

#[test]
fn a_replayed_request_opens_nothing_and_forgeries_end_nothing() {
    let [mut caller, mut called] = pair(Delivery::Packets);
    caller.call(called.address);
    let request = caller.say(Duration::ZERO).unwrap();
    for _ in 0..3 {
        called.hear(&request);
        assert_eq!(called.epochs(), None);
    }
    caller.hear(&called.say(Duration::ZERO).unwrap());
    let confirm = caller.say(Duration::ZERO).unwrap();
    assert_eq!(confirm.step(), Some(Step::Confirm));
    called.hear(&confirm);
    let open = called.epochs().unwrap();

    let mut rng = fastrand::Rng::with_seed(1);
    for step in 0..=u8::MAX {
        let mut forged = Hello::read_from_bytes(confirm.as_bytes()).unwrap();
        (forged.step, forged.secret, forged.echo) = (step, rng.u64(..).into(), rng.u64(..).into());
        assert_eq!(
            (called.hear(&forged), called.epochs()),
            (Outcome::Foreign, Some(open))
        );
    }
    called.manager.close(&called.machine.take().unwrap());
    assert_eq!(called.hear(&request), Outcome::Foreign);
}

#[test]
fn a_second_stream_waits_for_the_first_to_end() {
    let [mut caller, mut called] = pair(Delivery::Stream);
    for outcome in [Outcome::Paired, Outcome::Later] {
        caller.call(called.address);
        assert_eq!(called.hear(&caller.say(Duration::ZERO).unwrap()), outcome);
        assert!(called.epochs().is_some());
    }
}

#[test]
fn silence_counts_only_while_this_process_listens() {
    let mut liveness = Liveness::default();
    let mut check = |millis| liveness.check(Duration::from_millis(millis), INTERVAL, SILENCE);
    assert_eq!(
        [0, 199, 200, 399].map(&mut check),
        [Pulse::Fine, Pulse::Fine, Pulse::Probe, Pulse::Fine]
    );
    let hour = 3_600_000;
    assert_eq!(check(hour), Pulse::Probe);
    // The hour counted as a quarter of the limit.
    let silent_at = (0..)
        .step_by(100)
        .find(|after| check(hour + after) == Pulse::Silent);
    assert_eq!(silent_at, Some(29_700));
}

#[test]
fn a_committed_end_closes_the_first_call_and_leaves_the_second_alone() {
    let [mut caller, mut called] = pair(Delivery::Packets);
    for outcome in [Outcome::Paired, Outcome::Later] {
        caller.call(called.address);
        let request = caller.say(Duration::ZERO).unwrap();
        let machine = called
            .machine
            .get_or_insert_with(|| called.manager.accept(&caller.address));
        assert_eq!(machine.receive(&called.manager, &request), outcome);
        machine.commit();
    }
    let close = called.manager.close(called.machine.as_ref().unwrap());
    assert_eq!(caller.hear(&close), Outcome::Foreign);
    assert!(!caller.machine.unwrap().is_over());
}

#[test]
fn a_refusal_outranks_a_failed_write_and_the_refuser_s_own_call_waits() {
    let [mut caller, mut called] = pair(Delivery::Stream);
    caller.call(called.address);
    let denial = caller.say(Duration::ZERO).unwrap().denial().unwrap();
    called.call(caller.address);
    let machine = caller.machine.as_mut().unwrap();
    machine.fail(crate::Loss::exited());
    machine.receive(&caller.manager, &denial);
    assert_eq!(
        machine.receive(&caller.manager, &called.say(Duration::ZERO).unwrap()),
        Outcome::Later
    );
    assert_eq!(
        machine.report().map(|loss| loss.kind),
        Some(LossKind::Refused)
    );
}
