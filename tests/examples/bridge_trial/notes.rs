//! Damaged notes about the bodies of long messages, between two bare links of this process.

use std::time::{Duration, Instant};

use tautline::providers::bridge::Libfabric;
use tautline_hw::shared::SourceBuf;
use tautline_tests::fuzzing::{mangle, mangle_number, seeds};
use tautline_transport::datagram::{Arrivals, Datagram, Header};
use tautline_transport::os::coarse_now;
use tautline_transport::{
    Address, Arm, Driver, Identity, Loss, Memory, OneSided, PeerId, RemoteKey, Rma, Setup, Started,
    Wait,
};

use crate::{AnySpec, Result, Trial};

type Link = Libfabric<AnySpec>;

const MARK: Header = *b"\xb7\x1e\x5a\xc3bridge note\x9d\x42\xe8\x07\x6f";
const LEN: usize = 100_000;

#[derive(Default)]
struct Heard {
    outcome: Option<Started>,
    rejected: usize,
}

impl<P> Arrivals<P> for Heard {
    fn packet(&mut self, _: &Header, _: SourceBuf<'_>, _: impl FnOnce() -> Option<P>) {
        panic!("a note was taken for a packet");
    }

    fn bounced(&mut self, _: &P, _: Option<&Header>, loss: Loss) {
        panic!("a link was lost: {loss:?}");
    }

    fn rejected(&mut self) {
        self.rejected += 1;
    }

    fn finished(&mut self, _: u64, outcome: Started) {
        assert_eq!(self.outcome.replace(outcome), None);
    }
}

impl Heard {
    /// Drives both links until `step` gives something.
    fn until<T>(
        &mut self,
        links: &mut [Link; 2],
        mut step: impl FnMut(&mut Self, &mut [Link; 2]) -> Option<T>,
    ) -> T {
        let start = Instant::now();
        loop {
            if let Some(result) = step(self, links) {
                return result;
            }
            assert!(start.elapsed() < Duration::from_secs(20), "it hangs");
            for link in &mut *links {
                link.poll(self);
                link.tick(coarse_now(), self);
            }
        }
    }
}

impl Trial {
    fn bare_link(&self) -> Result<(Link, Address)> {
        let report = self.open()?.report().clone();
        let choice = report.remote().or(report.local()).ok_or("no device")?;
        let identity = Identity::generate()?;
        let link = Link::open(&Setup {
            spec: self.spec,
            device: choice.device.clone(),
            identity,
            sleeps: false,
            ports: None,
            clock: Default::default(),
            silence: Duration::from_secs(600),
        })?;
        let address = Address::new(identity).with_link(self.spec.wire_id, &link.iface_address());
        Ok((link, address.ok_or("no room in the address")?))
    }

    /// A right request gets its bytes and a wrong one gets none, whatever other notes come.
    pub fn notes(&self) -> Result {
        // Declared first, so that they outlive the links.
        let (mut source, mut into) = (vec![0; LEN], vec![0; LEN]);
        fastrand::Rng::with_seed(0).fill(&mut source);
        let expected = source.clone();
        let ((mut owner, owners), (mut asker, askers)) = (self.bare_link()?, self.bare_link()?);
        let paths = [owner.resolve(&askers), asker.resolve(&owners)].map(|path| path.unwrap());
        // SAFETY: nothing else uses the source from here on.
        let mr = unsafe { owner.register_source(PeerId(1), source.as_mut_slice().into()) };
        let right = mr.ok_or("no source")?.remote;
        let (mut links, mut heard, mut served) = ([owner, asker], Heard::default(), 0);
        for seed in seeds(0..1000) {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let (offset, len) = (rng.u64(..LEN as u64 / 2), rng.usize(1..LEN / 2));
            let side = rng.usize(..2);
            let (from, tag) = ([&owners, &askers][side].identity().id, rng.u64(..));
            let words = [
                from,
                tag,
                right.index.into(),
                right.key,
                offset,
                len as u64,
                rng.u64(..),
            ];
            let mut note = vec![rng.u8(..5)];
            note.extend(words.into_iter().flat_map(u64::to_le_bytes));
            mangle(rng, &mut note);
            heard.until(&mut links, |_, links| {
                links[side].send(&paths[side], &MARK, note[..].into()).ok()
            });

            let mut maybe = |right| match rng.u8(..5) {
                0 => mangle_number(rng, right),
                _ => right,
            };
            let remote = RemoteKey {
                index: maybe(right.index.into()) as u32,
                key: maybe(right.key),
                ..right
            };
            let offset = maybe(offset);
            into.fill(0);
            heard.until(&mut links, |_, [_, asker]| {
                let get = OneSided::Get((&mut into[..len]).into());
                // SAFETY: the buffer is left alone until the outcome has come.
                let started = unsafe { asker.one_sided(&paths[1], remote, offset, get, seed) };
                (started == Started::Pending).then_some(())
            });
            let outcome = heard.until(&mut links, |heard, _| heard.outcome.take());
            let allowed = expected.get(offset as usize..).filter(|_| remote == right);
            match allowed.and_then(|rest| rest.get(..len)) {
                Some(bytes) => assert!(into[..len] == *bytes, "seed {seed}: {outcome:?}"),
                None => assert!(into.iter().all(|byte| *byte == 0), "seed {seed}"),
            }
            served += usize::from(outcome == Started::Done(0));
        }
        // Requests from ports that do not exist are given up.
        heard.until(&mut links, |_, [owner, _]| {
            let is_idle = matches!(owner.arm(), Arm::Sleep(Some(nap)) if nap.as_millis() > 0);
            is_idle.then_some(())
        });
        println!("{served} served, {} notes rejected", heard.rejected);
        assert!(served > 0 && heard.rejected > 0);
        Ok(())
    }
}
