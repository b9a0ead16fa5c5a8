//! From settings to an open endpoint. This is the only place where a provider is chosen.

use tautline_transport::{
    Address, Described, Driver, Identity, OpenError, PROVIDERS, Setup, Spec, Transport,
};

use crate::links::{Auto, Link};
use crate::select::{self, Caps, Choice, Inventory, Report, Request};
use crate::{Config, Endpoint, Error, Result, Wait};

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

/// The links that selection settled on, best first, and the address that covers them.
struct Opened<T> {
    links: Vec<T>,
    address: Address,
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
        let Opened {
            links,
            address,
            report,
        } = self.open_builtin()?;
        Endpoint::new(Auto::new(links), address, report, self)
    }

    /// Opens an endpoint as [`Config::open`] does, and hands it to `app`. If one provider serves
    /// it, `app` runs as code compiled for that provider alone.
    ///
    /// # Errors
    ///
    /// As [`Config::open`].
    pub fn run<A: App>(&self, app: A) -> Result<A::Output> {
        let Opened {
            links,
            address,
            report,
        } = self.open_builtin()?;
        Link::run(
            links,
            Launch {
                app,
                config: self,
                address,
                report,
            },
        )
    }

    /// Opens an endpoint on one provider, built in or not, that is known at compile time.
    ///
    /// # Errors
    ///
    /// As [`Config::open`].
    pub fn open_on<T: Driver + Described>(&self) -> Result<Endpoint<T>> {
        self.open_as(T::SPEC)
    }

    /// As [`Config::open_on`], for a driver that serves more than one spec.
    ///
    /// # Errors
    ///
    /// As [`Config::open`].
    pub fn open_as<T: Driver>(&self, spec: &'static Spec) -> Result<Endpoint<T>> {
        let request = self.request.clone().providers(spec.name);
        let mut opened = self.settle(std::slice::from_ref(spec), &|_| true, &|_| true, request)?;
        let link = opened
            .links
            .pop()
            .ok_or(Error::Invalid("the spec serves no kind of peer"))?;
        Endpoint::new(link, opened.address, opened.report, self)
    }

    /// What [`Config::open`] would choose. It opens the winners and closes them again, as only that
    /// reveals a missing library or privilege, but disturbs no device that was not named.
    ///
    /// # Errors
    ///
    /// As [`Config::open`].
    pub fn explain(&self) -> Result<Report> {
        let request = self.request.clone().with_env()?;
        let named = request.names_device();
        let opens = |spec: &Spec| named || !spec.select.intrusive;
        Ok(self
            .settle::<Link>(PROVIDERS, &select::is_compiled, &opens, request)?
            .report)
    }

    fn open_builtin(&self) -> Result<Opened<Link>> {
        self.settle(
            PROVIDERS,
            &select::is_compiled,
            &|_| true,
            self.request.clone(),
        )
    }

    fn settle<T: Driver>(
        &self,
        specs: &'static [Spec],
        compiled: &dyn Fn(&Spec) -> bool,
        opens: &dyn Fn(&Spec) -> bool,
        request: Request,
    ) -> Result<Opened<T>> {
        let identity = Identity::generate()?;
        let mut opened: Vec<(&str, T)> = Vec::new();
        let mut try_open = |choice: &Choice| {
            if !opens(&choice.spec) {
                return Ok(choice.spec.caps);
            }
            let spec = specs.iter().find(|spec| spec.name == choice.spec.name);
            let setup = Setup {
                spec: spec.expect("selection chooses among the specs that it was given"),
                device: choice.device.clone(),
                identity,
                sleeps: self.wait != Wait::Spin,
                ports: self.ports.clone(),
                silence: self.silence,
            };
            let link = T::open(&setup).map_err(|OpenError(why)| why)?;
            let caps = setup
                .spec
                .caps
                .difference(link.lacks().unwrap_or(Caps::NONE));
            opened.push((setup.spec.name, link));
            Ok(caps)
        };
        let mut report = select::settle(
            specs,
            compiled,
            &request.with_env()?,
            &Inventory::host(),
            &mut try_open,
        )?;
        let (mut links, mut address, mut crowded_out) = (Vec::new(), Address::new(identity), false);
        for Choice { spec, .. } in [report.local(), report.remote(), report.fallback()]
            .into_iter()
            .flatten()
        {
            let Some(at) = opened.iter().position(|(name, _)| *name == spec.name) else {
                continue;
            };
            let (_, link) = opened.swap_remove(at);
            let locator = link.locator();
            if let Some(longer) = address.with_link(spec.wire_id, &locator) {
                address = longer;
                links.push(link);
            } else if report
                .fallback()
                .is_some_and(|choice| choice.spec.name == spec.name)
            {
                crowded_out = true;
            } else {
                let (len, limit) = (locator.len(), Address::MAX_LOCATOR);
                let why = format!(
                    "{} names itself in {len} bytes, and an address holds {limit}",
                    spec.name
                );
                return Err(Error::System(why.into()));
            }
        }
        if crowded_out {
            report.drop_fallback("the address has no room for it as a fallback");
        }
        Ok(Opened {
            links,
            address,
            report,
        })
    }
}

/// All that is needed to start an app, but for the type of its link.
pub(crate) struct Launch<'a, A> {
    app: A,
    config: &'a Config,
    address: Address,
    report: Report,
}

impl<A: App> Launch<'_, A> {
    pub fn on(self, link: impl Transport + 'static) -> Result<A::Output> {
        Ok(self
            .app
            .run(Endpoint::new(link, self.address, self.report, self.config)?))
    }
}
