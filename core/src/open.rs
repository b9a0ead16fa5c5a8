//! From settings to an open endpoint. This is the only place where a provider is chosen.

use tautline_transport::os::Clock;
use tautline_transport::{
    Address, Caps, Described, Device, Driver, Fabric, Identity, Mark, OpenError, Registry, Setup,
    Spec, Transport, Visitor, ip, is_compiled,
};

use crate::select::{self, Choice, Inventory, Report, Request};
use crate::{Auto, Builtin, Config, Endpoint, Error, Member, Progress, Result, Wait};

/// The fabrics on which an endpoint opens a second NIC.
const SECOND_NIC: [Fabric; 3] = [Fabric::Infiniband, Fabric::Roce, Fabric::Efa];

/// A program that [`Config::run`] compiles once for each provider.
///
/// ```
/// use tautline::{App, Config, Endpoint, Transport};
///
/// struct Echo;
///
/// impl App for Echo {
///     type Output = tautline::Result<usize>;
///
///     fn run<T: Transport>(self, mut endpoint: Endpoint<T>) -> Self::Output {
///         let own = endpoint.peer(&endpoint.address())?;
///         endpoint.send(own, 7, b"hello")?;
///         Ok(endpoint.recv(7, &mut [0; 64])?.len)
///     }
/// }
///
/// assert_eq!(Config::new().providers("shm").run(Echo)??, 5);
/// # Ok::<(), tautline::Error>(())
/// ```
pub trait App {
    /// What it returns.
    type Output;

    /// Runs on the endpoint that selection opened.
    fn run<T: Transport + 'static>(self, endpoint: Endpoint<T>) -> Self::Output;
}

/// The links that selection settled on, best first, and the addresses that cover them.
struct Opened<T> {
    links: Vec<Member<T>>,
    addresses: Vec<Address>,
    report: Report,
}

impl Config {
    /// Opens an endpoint on the best providers for this host.
    ///
    /// Each call on it costs one predictable branch to find the peer's provider.
    ///
    /// # Errors
    ///
    /// [`Error::NoProvider`], with every candidate's verdict, if none can serve.
    pub fn open(&self) -> Result<Endpoint> {
        self.open_in::<Builtin>()
    }

    /// As [`Config::open`], among the providers of a [`registry!`](crate::registry!).
    ///
    /// # Errors
    ///
    /// As [`Config::open`].
    pub fn open_in<R: Registry>(&self) -> Result<Endpoint<Auto<R>>> {
        let Opened {
            links,
            addresses,
            report,
        } = self.settle_in::<R>(&|_| true)?.with_marks(self)?;
        let link = Auto::new(links, addresses[0], self.silence()?);
        Endpoint::new(link, &addresses, report, self, Clock::default())
    }

    /// Opens an endpoint as [`Config::open`] does, and hands it to `app`. If one link serves
    /// it with no choice of paths, `app` runs as code compiled for that provider alone.
    ///
    /// # Errors
    ///
    /// As [`Config::open`].
    pub fn run<A: App>(&self, app: A) -> Result<A::Output> {
        self.run_in::<Builtin, A>(app)
    }

    /// As [`Config::run`], among the providers of a [`registry!`](crate::registry!).
    ///
    /// # Errors
    ///
    /// As [`Config::open`].
    pub fn run_in<R: Registry, A: App>(&self, app: A) -> Result<A::Output> {
        let Opened {
            links,
            addresses,
            report,
        } = self.settle_in::<R>(&|_| true)?.with_marks(self)?;
        let own = addresses[0];
        let launch = Launch {
            app,
            config: self,
            addresses,
            report,
        };
        match <[_; 1]>::try_from(links) {
            Ok([only]) if !own.has_mark(Mark::Multipath) => only.link.visit(launch),
            links => launch.visit(Auto::new(
                links.map_or_else(|all| all, Vec::from),
                own,
                self.silence()?,
            )),
        }
    }

    /// Opens an endpoint on one provider, built in or not, that is known at compile time. It has one
    /// connection to each peer, and so no failover.
    ///
    /// # Errors
    ///
    /// As [`Config::open`].
    pub fn open_on<T: Driver + Transport + Described>(&self) -> Result<Endpoint<T>> {
        self.open_as(T::SPEC)
    }

    /// As [`Config::open_on`], for a driver that serves more than one spec.
    ///
    /// # Errors
    ///
    /// As [`Config::open`].
    pub fn open_as<T: Driver + Transport>(&self, spec: &'static Spec) -> Result<Endpoint<T>> {
        let request = self.request.clone().providers(spec.name);
        let mut opened = self.settle(std::slice::from_ref(spec), &|_| true, &|_| true, request)?;
        let Member { link, .. } =
            (opened.links.pop()).ok_or(Error::Invalid("the spec serves no kind of peer"))?;
        Endpoint::new(
            link,
            &opened.addresses,
            opened.report,
            self,
            Clock::default(),
        )
    }

    /// What [`Config::open`] would choose. It opens the winners and closes them again, as only that
    /// reveals a missing library or privilege, but disturbs no device that was not named.
    ///
    /// # Errors
    ///
    /// As [`Config::open`].
    pub fn explain(&self) -> Result<Report> {
        self.explain_in::<Builtin>()
    }

    /// As [`Config::explain`], among the providers of a [`registry!`](crate::registry!).
    ///
    /// # Errors
    ///
    /// As [`Config::open`].
    pub fn explain_in<R: Registry>(&self) -> Result<Report> {
        let named = self.request.clone().with_env()?.names_device();
        Ok(self
            .settle_in::<R>(&|spec| named || !spec.select.intrusive)?
            .report)
    }

    fn settle_in<R: Registry>(&self, opens: &dyn Fn(&Spec) -> bool) -> Result<Opened<R>> {
        let mut opened =
            self.settle::<R>(R::SPECS, &is_compiled::<R>, opens, self.request.clone())?;
        // A second NIC of a fabric doubles the rate and outlasts the first. More would cost each process
        // memory that the host's other ranks put to better use.
        let is_wanted = |member: &Member<R>| {
            member
                .spec
                .select
                .fabrics
                .iter()
                .any(|it| SECOND_NIC.contains(it))
        };
        if let Some(at) = opened.links.iter().position(is_wanted)
            && let Member { spec, device, .. } = &opened.links[at]
            && let Some(device) = device
                .others
                .first()
                .filter(|_| spec.select.feature != Some("ofi"))
        {
            match open(&self.setup(spec, device, opened.addresses[0].identity())?) {
                Ok(second) => opened.links.insert(at + 1, second),
                Err(why) => tracing::info!("{} does without {device}: {why}", spec.name),
            }
        }
        Ok(opened)
    }

    fn setup(&self, spec: &'static Spec, device: &Device, identity: Identity) -> Result<Setup> {
        Ok(Setup {
            spec,
            device: device.clone(),
            identity,
            sleeps: self.wait != Wait::Spin,
            ports: self.chosen_ports()?,
            silence: self.silence()?,
            clock: Clock::default(),
        })
    }

    fn settle<T: Driver + Transport>(
        &self,
        specs: &'static [Spec],
        compiled: &dyn Fn(&Spec) -> bool,
        opens: &dyn Fn(&Spec) -> bool,
        request: Request,
    ) -> Result<Opened<T>> {
        let identity = Identity::generate()?;
        // A mistake in a setting is no provider's failure.
        let _ = (self.silence()?, self.chosen_ports()?);
        let mut opened: Vec<Member<T>> = Vec::new();
        let mut try_open = |choice: &Choice| {
            if !opens(&choice.spec) {
                return Ok(choice.spec.caps);
            }
            let spec = specs.iter().find(|spec| spec.name == choice.spec.name);
            let spec = spec.expect("selection chooses among the specs that it was given");
            let setup = self
                .setup(spec, &choice.device, identity)
                .map_err(|error| error.to_string())?;
            let member = open::<T>(&setup).map_err(|OpenError(why)| why)?;
            let caps = spec.caps.difference(member.link.missing_caps());
            opened.push(member);
            Ok(caps)
        };
        let mut report = select::settle(
            specs,
            compiled,
            &request.with_env()?,
            &Inventory::host(),
            &mut try_open,
        )?;
        let (mut links, mut addresses) = (Vec::new(), vec![Address::new(identity)]);
        let mut crowded = None;
        for Choice { spec, .. } in [report.local(), report.remote(), report.fallback()]
            .into_iter()
            .flatten()
        {
            let Some(at) = opened
                .iter()
                .position(|member| member.spec.name == spec.name)
            else {
                continue;
            };
            let member = opened.swap_remove(at);
            // Sockets offer as many addresses as there is room for.
            let fitted = member.link.listening_port().map(|port| {
                ip::pack(
                    &member.device.offered_addresses(),
                    port,
                    addresses[0].room(),
                )
            });
            let iface_address = fitted
                .filter(|entry| !entry.is_empty())
                .unwrap_or_else(|| member.iface_address.clone());
            links.push(member);
            if let Some(longer) = addresses[0].with_link(spec.wire_id, &iface_address) {
                addresses[0] = longer;
            } else if report
                .fallback()
                .is_some_and(|choice| choice.spec.name == spec.name)
            {
                // A datagram link cannot answer a caller whose address does not name it.
                let further = Address::new(identity)
                    .with_link(spec.wire_id, &iface_address)
                    .filter(|_| spec.link.ordered);
                if further.is_none() {
                    links.pop();
                }
                crowded = Some(further.is_some());
                addresses.extend(further);
            } else {
                let (len, limit) = (iface_address.len(), Address::MAX_IFACE_ADDRESS);
                let why = format!(
                    "{} names itself in {len} bytes, and an address holds {limit}",
                    spec.name
                );
                return Err(Error::System(why.into()));
            }
        }
        if let Some(is_kept) = crowded {
            report.crowd_out_fallback(is_kept);
        }
        Ok(Opened {
            links,
            addresses,
            report,
        })
    }
}

fn open<T: Driver>(setup: &Setup) -> Result<Member<T>, OpenError> {
    let link = T::open(setup)?;
    Ok(Member {
        spec: setup.spec,
        device: setup.device.clone(),
        iface_address: link.iface_address(),
        link,
    })
}

impl<T: Transport> Opened<T> {
    /// Says in the addresses what peers need to know before they connect.
    fn with_marks(mut self, config: &Config) -> Result<Self> {
        let networks = || {
            self.links
                .iter()
                .filter(|member| member.spec.caps.contains(Caps::REMOTE_COMM))
        };
        let can_redial = |member: &Member<T>| {
            let leaves_host = member
                .device
                .offered_addresses()
                .iter()
                .any(|ip| !ip.is_loopback());
            member.link.listening_port().is_some() && leaves_host
        };
        let marks = [
            (
                Mark::Multipath,
                networks().count() > 1 || networks().any(can_redial),
            ),
            (Mark::Attentive, config.chosen_progress()? == Progress::Auto),
        ];
        for (mark, _) in marks.into_iter().filter(|(_, applies)| *applies) {
            self.addresses
                .iter_mut()
                .for_each(|address| *address = address.with_mark(mark));
        }
        Ok(self)
    }
}

/// All that is needed to start an app, but for the type of its link.
struct Launch<'a, A> {
    app: A,
    config: &'a Config,
    addresses: Vec<Address>,
    report: Report,
}

impl<A: App> Visitor for Launch<'_, A> {
    type Output = Result<A::Output>;

    fn visit<T: Transport + 'static>(self, link: T) -> Self::Output {
        let endpoint = Endpoint::new(
            link,
            &self.addresses,
            self.report,
            self.config,
            Clock::default(),
        )?;
        Ok(self.app.run(endpoint))
    }
}
