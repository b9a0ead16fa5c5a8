//! Says what became of each of a host's adapters.

use tautline_transport::Device;

use super::device::is_management;
use super::inventory::{Backing, Port};
use super::report::{Adapter, Report, Verdict};
use super::scope::Scope;
use super::spelling::printable;

impl Scope<'_> {
    /// A host may have hundreds of veths, so virtual interfaces that cannot be used are left out.
    pub fn adapters(&self, report: &Report) -> Vec<Adapter> {
        let is_of_note = |port: &&Port| {
            port.backing == Backing::Hardware || !port.fabric.is_netdev() || port.fault.is_none()
        };
        let adapter = |port: &Port| {
            let (verdict, reason) = self.standing(port, report);
            Adapter {
                name: port.name.clone(),
                port: port.number,
                fabric: port.fabric,
                verdict,
                reason: printable(reason),
            }
        };
        self.inventory
            .ports()
            .iter()
            .filter(is_of_note)
            .map(adapter)
            .collect()
    }

    fn standing(&self, port: &Port, report: &Report) -> (Verdict, String) {
        let is_it = |device: &Device| port.is(device);
        let roles = [
            (report.remote(), Verdict::Selected),
            (report.local(), Verdict::Selected),
            (report.fallback(), Verdict::Fallback),
        ];
        for (choice, verdict) in roles
            .into_iter()
            .filter_map(|(it, verdict)| Some((it?, verdict)))
        {
            let name = choice.spec.name;
            if is_it(&choice.device) {
                return (verdict, format!("best for {name}"));
            } else if choice.device.others.iter().any(is_it) {
                let what = if is_management(port) {
                    "a management link"
                } else {
                    "another path"
                };
                return (
                    Verdict::Usable,
                    format!("{what} for {name}, after {}", choice.device),
                );
            }
        }
        let serves = |fabrics: &[_]| fabrics.contains(&port.fabric);
        let candidates = || report.candidates().iter();
        let judged = candidates().find(|it| it.device.as_ref().is_some_and(is_it));
        let able = candidates().find(|it| serves(it.spec.select.fabrics) && it.device.is_some());
        let if_named = candidates().find(|it| serves(it.spec.select.fabrics_if_named));
        match (&port.fault, judged, able, if_named) {
            _ if !self.admits(port) => (Verdict::Excluded, "the request rules it out".into()),
            (Some(fault), ..) => (Verdict::Unusable, fault.clone()),
            (_, Some(it), ..) => (it.verdict, format!("{}: {}", it.spec.name, it.reason)),
            (_, _, Some(_), _) => (Verdict::Usable, "another device has more merit".into()),
            (.., Some(it)) => (
                Verdict::Usable,
                format!("{} serves it only when named", it.spec.name),
            ),
            _ => (
                Verdict::Lacking,
                format!("no admitted provider serves {}", port.fabric),
            ),
        }
    }
}
