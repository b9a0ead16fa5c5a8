//! An endpoint's share of a NIC: its place on the fabric, its queues, portals and pinned memory.

use std::ffi::c_int;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::null_mut;

use rustix::event::epoll;
use rustix::process::{getegid, geteuid};
use tautline_transport::memory::Domain;

use tautline_hw::shared::{DestBuf, Mapping, SourceBuf};
use tautline_transport::{Access, OpenError};

use super::commands::CommandQueue;
use super::events::EventQueue;
use super::job::Job;
use super::library::{Argument, Destructor, Functions, Handle, Object, SLOT, create, read};
use super::spec::{
    CommandQueueOptions, DeviceInfo, DomainInfo, EventQueueOptions, IfaceAddress, List, MapFlag,
    MemoryInfo, Pid, PortalInfo, PortalOptions, ProfileInfo, Service, ServiceList, TrafficClass,
    TrafficType, UpdatePolicy, limits,
};

/// An endpoint's two portals, numbered within its domain.
#[derive(Clone, Copy)]
pub enum PortalIndex {
    /// Leads to the receive buffers.
    Packets = 0,
    /// Leads to registered memory.
    Memory = 1,
}

/// A portal table entry: the list of buffers behind a [`PortalIndex`].
pub struct Portal {
    handle: Handle,
    pub number: u16,
}

// SAFETY: the library's objects belong to no thread.
unsafe impl Send for Portal {}

/// Memory as the NIC addresses it.
#[derive(Clone, Copy)]
pub struct IoMemory {
    /// What to add to an address of this process.
    shift: u64,
    pub context: u8,
}

impl IoMemory {
    #[inline(always)]
    pub fn address_of(self, byte: *const u8) -> u64 {
        self.shift.wrapping_add(byte.addr() as u64)
    }
}

/// Memory that the NIC can reach until this is dropped.
pub struct Pinned {
    object: Object,
    pub io: IoMemory,
}

/// Pages for a queue or for packets. The [`Nic`] that made them owns them.
#[derive(Clone, Copy)]
pub struct Pages {
    /// `'static` stands for the life of the [`Nic`].
    pub view: DestBuf<'static>,
    pub io: IoMemory,
    registration: Handle,
}

// SAFETY: the pages belong to no thread.
unsafe impl Send for Pages {}

/// The owner of everything that libcxi has allocated for an endpoint. What it hands out must not be
/// used after it is dropped.
pub struct Nic {
    name: String,
    functions: &'static Functions,
    info: DeviceInfo,
    iface_address: IfaceAddress,
    device: Handle,
    interface: Handle,
    domain: Handle,
    /// What the event queues' interrupts wake.
    wait: Handle,
    memory: &'static Domain,
    profile: u32,
    /// Each may depend on those before it.
    objects: Vec<Object>,
    pages: Vec<Mapping>,
}

// SAFETY: the library's objects belong to no thread.
unsafe impl Send for Nic {}

impl Nic {
    pub fn open(name: &str) -> Result<Self, OpenError> {
        let job = Job::from_variables(name, |variable| std::env::var(variable).ok())?;
        let functions = Functions::get()?;
        let unit = name.strip_prefix("cxi").and_then(|unit| unit.parse().ok());
        let unit = unit.ok_or_else(|| OpenError(format!("{name} is not a Cassini NIC")))?;
        // SAFETY: the call only stores the handle.
        let device = create(|out| unsafe { (functions.open_device)(unit, out) })
            .map_err(|error| OpenError::os(&format!("opening /dev/{name}"), error))?;
        let mut nic = Self {
            name: name.into(),
            functions,
            // SAFETY: a device starts with its description.
            info: unsafe { read(device) },
            iface_address: IfaceAddress::new(),
            device,
            interface: null_mut(),
            domain: null_mut(),
            wait: null_mut(),
            memory: Domain::get(),
            profile: 0,
            objects: Vec::new(),
            pages: Vec::new(),
        };
        if nic.info.retry_queue() == 0 {
            return Err(OpenError(format!(
                "{name} has no retry handler, without which a lost packet is never resent; ask the \
                 administrator to start cxi_rh@{name}"
            )));
        }
        if !(1..=IfaceAddress::PID.width).contains(&nic.info.pid_bits()) {
            return Err(OpenError(format!(
                "libcxi describes {name} in a layout that this release does not know; use the cxi \
                 provider"
            )));
        }
        nic.join(job.map_or_else(|| nic.find_service(), Ok)?)?;
        Ok(nic)
    }

    fn find_service(&self) -> Result<Job, OpenError> {
        // SAFETY: the call only stores the list.
        let list = create(|out| unsafe { (self.functions.get_svc_list)(self.device, out) })
            .map_err(|error| self.explain("listing the services", error))?;
        // SAFETY: that many services follow the count, and they are copied before the list is freed.
        let services = unsafe {
            let indices = 0..read::<ServiceList>(list).count() as usize;
            let at = |index| list.byte_add(ServiceList::SIZE + index * Service::SIZE);
            let services = Vec::from_iter(indices.map(|index| read(at(index))));
            (self.functions.free_svc_list)(list);
            services
        };
        Job::from_services(
            &self.name,
            &services,
            geteuid().as_raw(),
            getegid().as_raw(),
        )
    }

    fn join(&mut self, Job { vni, service }: Job) -> Result<(), OpenError> {
        let (functions, device) = (self.functions, self.device);
        let entering = format!("using service {service}, which must be this job's,");
        let joining = format!("joining VNI {vni}, which service {service} must allow,");
        let (class, kind) = (TrafficClass::BEST_EFFORT.0, TrafficType::DEFAULT.0);
        // SAFETY: each call is given live objects, and each object is read as its own type.
        let domain: DomainInfo = unsafe {
            let interface = self.keep(&entering, functions.destroy_lni, |out| {
                (functions.alloc_lni)(device, out, service)
            })?;
            let profile = self.keep(&joining, functions.destroy_cp, |out| {
                (functions.alloc_cp)(interface, vni.into(), class.into(), kind.into(), out)
            })?;
            self.domain = self.keep(&joining, functions.destroy_domain, |out| {
                (functions.alloc_domain)(interface, vni.into(), Pid::ANY.0.into(), out)
            })?;
            self.wait = self.keep(
                "allocating a wait object",
                functions.destroy_wait_obj,
                |out| (functions.alloc_wait_obj)(interface, out),
            )?;
            self.interface = interface;
            self.profile = read::<ProfileInfo>(profile).id();
            read(self.domain)
        };
        self.iface_address = (self.iface_address)
            .with_nid(self.info.nid())
            .with_pid(domain.pid() as u16)
            .with_vni(vni);
        Ok(())
    }

    /// # Safety
    ///
    /// As [`Object::new`]; the order of destruction is seen to here.
    unsafe fn keep(
        &mut self,
        doing: &str,
        destroy: Destructor,
        make: impl FnOnce(*mut Handle) -> c_int,
    ) -> Result<Handle, OpenError> {
        // SAFETY: the caller vouches for the functions.
        let object = unsafe { Object::new(make, destroy) };
        let object = object.map_err(|error| self.explain(doing, error))?;
        Ok(self.objects.push_mut(object).handle())
    }

    fn explain(&self, doing: &str, error: io::Error) -> OpenError {
        let is_quota = matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EBUSY));
        let OpenError(cause) = OpenError::os(&format!("{doing} on {}", self.name), error);
        OpenError(if is_quota {
            format!("{cause}; open fewer endpoints, or raise the job's quota with srun --network")
        } else {
            cause
        })
    }

    /// A descriptor that is readable from an interrupt until [`clear_interrupt`](Self::clear_interrupt).
    /// The driver's own is a file in sysfs, which is always readable, and urgent instead.
    pub fn interrupts(&self) -> io::Result<OwnedFd> {
        // SAFETY: the wait object is alive, and keeps its descriptor open.
        let file = unsafe { BorrowedFd::borrow_raw((self.functions.get_wait_obj_fd)(self.wait)) };
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(
            &set,
            file,
            epoll::EventData::new_u64(0),
            epoll::EventFlags::PRI,
        )?;
        Ok(set)
    }

    pub fn clear_interrupt(&self) {
        // SAFETY: the wait object is alive.
        unsafe { (self.functions.clear_wait_obj)(self.wait) };
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn iface_address(&self) -> IfaceAddress {
        self.iface_address
    }

    pub fn min_free_shift(&self) -> u32 {
        self.info.min_free_shift()
    }

    /// How many low bits of an event's `initiator` are the NID. The PID has the rest.
    pub fn nid_bits(&self) -> u32 {
        u32::BITS - self.info.pid_bits()
    }

    /// How this endpoint signs its commands.
    pub fn initiator(&self) -> u32 {
        u32::from(self.iface_address.pid()) << self.nid_bits() | self.iface_address.nid()
    }

    /// Lets the NIC read or write memory, or both.
    ///
    /// # Safety
    ///
    /// The result must be dropped before this is, and before the memory stops allowing `access`.
    pub unsafe fn pin(&self, memory: SourceBuf<'_>, access: Access) -> io::Result<Pinned> {
        let flags = MapFlag::PIN.0
            | match access {
                Access::Read => MapFlag::READ.0,
                Access::Write | Access::ReadWrite => MapFlag::READ.0 | MapFlag::WRITE.0,
            };
        self.memory.count_registration();
        let (map, start, len) = (self.functions.map, memory.as_ptr(), memory.len());
        // SAFETY: the caller vouches for the memory and the order; the object is read as its type.
        let (info, object) = unsafe {
            let make = |out| map(self.interface, start, len, flags.into(), null_mut(), out);
            let object = Object::new(make, self.functions.unmap)?;
            (read::<MemoryInfo>(object.handle()), object)
        };
        let io = IoMemory {
            shift: info.io_address().wrapping_sub(info.address()),
            context: info.address_context(),
        };
        Ok(Pinned { object, io })
    }

    /// Zeroed, pinned pages.
    pub fn pages(&mut self, len: usize) -> Result<Pages, OpenError> {
        let doing = "pinning memory, within `ulimit -l`,";
        let len = len.next_multiple_of(rustix::param::page_size());
        let mapping = Mapping::anonymous(len).map_err(|error| self.explain(doing, error))?;
        let start = self.pages.push_mut(mapping).view().as_ptr();
        // SAFETY: the pages are unmapped last of all, and no slice of them exists.
        let (view, pinned) = unsafe {
            let view = DestBuf::from_raw(start, len);
            (view, self.pin(view.as_source(), Access::ReadWrite))
        };
        let Pinned { object, io } = pinned.map_err(|error| self.explain(doing, error))?;
        let registration = self.objects.push_mut(object).handle();
        Ok(Pages {
            view,
            io,
            registration,
        })
    }

    /// A queue for `arrivals` messages, and `own` events that this endpoint's commands cause.
    pub fn event_queue(&mut self, arrivals: usize, own: usize) -> Result<EventQueue, OpenError> {
        // Read events are released in batches, and the NIC keeps a few slots for itself.
        let pages = self.pages((arrivals + own + 2 * limits::EVENT_BATCH) * SLOT)?;
        let options = EventQueueOptions::new()
            .with_start(pages.view.as_ptr().expose_provenance() as u64)
            .with_length(pages.view.len() as u64)
            .with_long_target_events(true)
            .with_no_combining(true)
            .with_reserved_slots(own as u32);
        let (functions, interface) = (self.functions, self.interface);
        let wait = self.wait;
        // SAFETY: the objects are alive, and the queue is new and has these pages to itself.
        unsafe {
            let queue = self.keep("allocating an event queue", functions.destroy_evtq, |out| {
                let (options, none) = (&mut Argument(options), null_mut());
                let memory = pages.registration;
                (functions.alloc_evtq)(interface, memory, options.as_handle(), wait, none, out)
            })?;
            EventQueue::new(queue, pages.view)
        }
    }

    /// A transmit or a target queue. A command that the NIC rejects is reported in `failures`.
    pub fn command_queue(
        &mut self,
        transmits: bool,
        failures: &EventQueue,
    ) -> Result<CommandQueue, OpenError> {
        let options = CommandQueueOptions::new()
            .with_slots(limits::COMMAND_SLOTS as u32)
            .with_policy(UpdatePolicy::SELDOM_AND_WHEN_EMPTY)
            .with_transmits(transmits)
            .with_profile(if transmits { self.profile } else { 0 });
        let (functions, interface) = (self.functions, self.interface);
        // SAFETY: the objects are alive, and the queue is new.
        unsafe {
            let queue = self.keep(
                "allocating a command queue",
                functions.destroy_cmdq,
                |out| {
                    let options = &mut Argument(options);
                    (functions.alloc_cmdq)(interface, failures.handle(), options.as_handle(), out)
                },
            )?;
            CommandQueue::new(read(queue))
        }
    }

    /// A portal, which is still disabled.
    pub fn portal(
        &mut self,
        portal_index: PortalIndex,
        events: &EventQueue,
    ) -> Result<Portal, OpenError> {
        let options = PortalOptions::new()
            .with_matching(true)
            .with_long_events(true);
        let (functions, interface, domain) = (self.functions, self.interface, self.domain);
        // SAFETY: the objects are alive, and the portal is read as its own type.
        unsafe {
            let handle = self.keep("allocating a portal", functions.destroy_pte, |out| {
                let options = &mut Argument(options);
                (functions.alloc_pte)(interface, events.handle(), options.as_handle(), out)
            })?;
            self.keep("addressing a portal", functions.unmap_pte, |out| {
                (functions.map_pte)(handle, domain, portal_index as u32, false, out)
            })?;
            let number = read::<PortalInfo>(handle).number() as u16;
            Ok(Portal { handle, number })
        }
    }

    /// Stops the messages that matched a buffer before it was unlinked. Says whether that worked.
    pub fn invalidate(&self, portal: &Portal, buffer: u16) -> bool {
        let (invalidate, list) = (self.functions.invalidate_pte_le, List::PRIORITY.0);
        // SAFETY: the portal is alive.
        unsafe { invalidate(portal.handle, buffer.into(), list.into()) == 0 }
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        while self.objects.pop().is_some() {}
        // SAFETY: nothing is left that uses the device.
        unsafe { (self.functions.close_device)(self.device) };
    }
}
