//! What `fi_getinfo` promises, given a program's hints.

#![forbid(unsafe_code)]

use std::ffi::c_int;

use tautline::Progress;
use tautline_abi::libfabric::*;

use crate::name::Format;
use crate::variables::stand_in;

/// The longest message that an inject call takes.
pub const INJECT_SIZE: usize = 8192;
pub const IOV_LIMIT: usize = 8;
pub const MAX_MESSAGE: usize = isize::MAX as usize;
/// The engine's queues grow, so any depth is honoured. This is for programs that ask.
const QUEUE_DEPTH: usize = 16384;
/// The same for counts of objects, which only memory and descriptors limit.
const OBJECTS: usize = 1024;
/// The most bytes that one atomic call works on.
pub const MAX_ATOMIC_BYTES: usize = 8192;
/// The size of keys and of remote CQ data.
const WORD: usize = size_of::<u64>();

const KINDS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
const MESSAGE_WAYS: u64 = FI_SEND | FI_RECV;
const MEMORY_WAYS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const TRANSMIT_CAPS: u64 = KINDS | FI_HMEM | FI_SEND | FI_READ | FI_WRITE;
const RECEIVE_CAPS: u64 = KINDS
    | FI_HMEM
    | FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_DIRECTED_RECV
    | FI_MULTI_RECV
    | FI_RMA_EVENT
    | FI_SOURCE;
/// Every capability that some choice of providers has.
const ALL_CAPS: u64 = TRANSMIT_CAPS | RECEIVE_CAPS | REACH;

pub const TRANSMIT_FLAGS: u64 = FI_COMPLETION
    | FI_INJECT
    | FI_INJECT_COMPLETE
    | FI_TRANSMIT_COMPLETE
    | FI_DELIVERY_COMPLETE
    | FI_MATCH_COMPLETE;
pub const RECEIVE_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;
const ORDER: u64 = FI_ORDER_SAS
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;
/// 64 fields of one bit: any mask will do.
const ANY_TAG_FORMAT: u64 = 0xaaaa_aaaa_aaaa_aaaa;
/// `mr_mode` before libfabric 1.5, where it was one of two values.
const MR_BASIC: c_int = 1;
const MR_SCALABLE: c_int = 2;

/// An `fi_info` without its strings and addresses. A zero in hints means anything.
#[derive(Clone, Copy, Default)]
pub struct Attributes {
    pub caps: u64,
    pub addr_format: u32,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub domain: fi_domain_attr,
}

fn or<T: Default + PartialEq>(hint: T, otherwise: T) -> T {
    if hint == T::default() {
        otherwise
    } else {
        hint
    }
}

fn progress() -> c_int {
    match Progress::from_env() {
        Ok(Progress::Manual) => FI_PROGRESS_MANUAL,
        _ => FI_PROGRESS_AUTO,
    }
}

impl Attributes {
    /// The capabilities that these hints ask for anywhere.
    pub fn wanted(&self) -> u64 {
        self.caps | self.tx.caps | self.rx.caps | self.domain.caps
    }

    /// Whether they ask for GPU memory.
    pub fn wants_gpu(&self) -> bool {
        self.wanted() & FI_HMEM != 0
    }

    /// An operation on GPU memory has one buffer.
    fn iov_limit(&self) -> usize {
        if self.wants_gpu() { 1 } else { IOV_LIMIT }
    }

    /// `FI_MR_BASIC`.
    fn is_basic(&self) -> bool {
        self.domain.mr_mode & MR_BASIC != 0
    }

    /// Whether a domain is opened with these bits of `FI_MR_BASIC`. They are never required, but some
    /// programs set them in what `fi_getinfo` gave, and libfabric's own providers then obey.
    pub fn has_mr_mode(&self, bits: c_int) -> bool {
        self.is_basic() || self.domain.mr_mode & bits == bits
    }

    /// The format to answer these hints with. Clients of a provider that the plug-in stands in for
    /// have room for a socket address, and some have none for ours.
    pub fn format(&self) -> Format {
        match Format::of(self.addr_format) {
            Some(Format::Opaque) if stand_in().is_some() && self.wanted() & FI_SOURCE == 0 => {
                Format::Socket
            }
            format => format.unwrap_or(Format::Opaque),
        }
    }

    /// The first of these hints that no choice of providers meets.
    pub fn unmet(&self) -> Option<&'static str> {
        let Self {
            tx, rx, ep, domain, ..
        } = self;
        let contexts = [
            ep.tx_ctx_cnt,
            ep.rx_ctx_cnt,
            domain.max_ep_tx_ctx,
            domain.max_ep_rx_ctx,
        ];
        let ordered = [
            ep.max_order_raw_size,
            ep.max_order_war_size,
            ep.max_order_waw_size,
        ];
        let demands = [
            (
                ![FI_EP_UNSPEC, FI_EP_RDM].contains(&ep.r#type),
                "an endpoint type other than RDM",
            ),
            (
                self.wanted() & !ALL_CAPS != 0,
                "a capability that is not offered",
            ),
            (
                self.wants_gpu() && domain.mr_mode & FI_MR_HMEM == 0,
                "GPU memory without FI_MR_HMEM",
            ),
            (
                self.wants_gpu() && self.wanted() & FI_ATOMIC != 0,
                "atomics on GPU memory",
            ),
            (Format::of(self.addr_format).is_none(), "an address format"),
            (
                self.addr_format != FI_FORMAT_UNSPEC && stand_in().is_none(),
                "socket addresses, which need TAUTLINE_OFI_NAME",
            ),
            (
                self.addr_format != FI_FORMAT_UNSPEC && self.wanted() & FI_SOURCE != 0,
                "the sources of messages as socket addresses",
            ),
            (
                ep.protocol != 0 && stand_in().is_none(),
                "a wire protocol, which needs TAUTLINE_OFI_NAME",
            ),
            (ep.max_msg_size > MAX_MESSAGE, "longer messages"),
            (
                contexts.iter().any(|count| *count > 1),
                "scalable endpoints or shared contexts",
            ),
            (
                domain.max_ep_stx_ctx > 0 || domain.max_ep_srx_ctx > 0,
                "shared contexts",
            ),
            (
                ep.auth_key_size > 0 || domain.auth_key_size > 0,
                "an authorization key",
            ),
            (
                (tx.msg_order | rx.msg_order) & !ORDER != 0,
                "more message ordering",
            ),
            (
                ordered.iter().any(|size| *size > MAX_ATOMIC_BYTES),
                "more data ordering",
            ),
            (tx.comp_order | rx.comp_order != 0, "ordered completions"),
            (
                tx.op_flags & !TRANSMIT_FLAGS != 0,
                "a transmit flag that is not offered",
            ),
            (
                rx.op_flags & !RECEIVE_FLAGS != 0,
                "a receive flag that is not offered",
            ),
            (tx.inject_size > INJECT_SIZE, "a larger inject size"),
            (
                tx.iov_limit.max(rx.iov_limit) > self.iov_limit(),
                "longer vectors",
            ),
            (
                tx.rma_iov_limit.max(domain.mr_iov_limit) > 1,
                "vectors of remote memory",
            ),
            (
                domain.data_progress == FI_PROGRESS_AUTO && progress() != FI_PROGRESS_AUTO,
                "automatic progress, which TAUTLINE_PROGRESS has turned off",
            ),
            (
                domain.cq_data_size.max(domain.mr_key_size) > WORD,
                "more than 64 bits of data or key",
            ),
        ];
        demands
            .into_iter()
            .find_map(|(is_made, what)| is_made.then_some(what))
    }

    /// The answer to hints that can be met, from providers that have `offered`.
    pub fn answer(&self, offered: u64, api: u32) -> Self {
        let caps = self.enabled(offered);
        let is_scalable = api < version(1, 5) || self.domain.mr_mode == MR_SCALABLE;
        let count = |hint: usize| hint.max(OBJECTS);
        let tx = fi_tx_attr {
            caps: or(self.tx.caps, caps) & TRANSMIT_CAPS,
            op_flags: self.tx.op_flags,
            msg_order: ORDER,
            inject_size: INJECT_SIZE,
            size: self.tx.size.max(QUEUE_DEPTH),
            iov_limit: self.iov_limit(),
            rma_iov_limit: 1,
            tclass: self.tx.tclass,
            ..Default::default()
        };
        let rx = fi_rx_attr {
            caps: or(self.rx.caps, caps) & RECEIVE_CAPS,
            op_flags: self.rx.op_flags,
            msg_order: ORDER,
            size: self.rx.size.max(QUEUE_DEPTH),
            iov_limit: self.iov_limit(),
            ..Default::default()
        };
        let ep = fi_ep_attr {
            r#type: FI_EP_RDM,
            protocol: or(
                self.ep.protocol,
                if stand_in().is_some_and(|other| *other.name == *c"tcp") {
                    FI_PROTO_XNET
                } else {
                    0
                },
            ),
            protocol_version: tautline::Address::VERSION.into(),
            max_msg_size: MAX_MESSAGE,
            max_order_raw_size: MAX_ATOMIC_BYTES,
            max_order_war_size: MAX_ATOMIC_BYTES,
            max_order_waw_size: MAX_ATOMIC_BYTES,
            // Since 2.0, small values name formats. A mask is a right answer to those too.
            mem_tag_format: match self.ep.mem_tag_format {
                ..=0xffff => ANY_TAG_FORMAT,
                mask => mask,
            },
            tx_ctx_cnt: 1,
            rx_ctx_cnt: 1,
            ..Default::default()
        };
        let domain = fi_domain_attr {
            threading: or(self.domain.threading, FI_THREAD_SAFE),
            // Every control call is complete when it returns.
            control_progress: or(self.domain.control_progress, FI_PROGRESS_AUTO),
            data_progress: or(self.domain.data_progress, progress()),
            resource_mgmt: or(self.domain.resource_mgmt, FI_RM_ENABLED),
            // Unspecified says that either kind can be opened.
            av_type: self.domain.av_type,
            mr_mode: match (self.is_basic(), is_scalable) {
                (false, _) if self.wants_gpu() => FI_MR_HMEM,
                (true, _) => MR_BASIC,
                (false, true) => MR_SCALABLE,
                (false, false) => 0,
            },
            mr_key_size: WORD,
            cq_data_size: WORD,
            cq_cnt: count(self.domain.cq_cnt),
            ep_cnt: count(self.domain.ep_cnt),
            tx_ctx_cnt: count(self.domain.tx_ctx_cnt),
            rx_ctx_cnt: count(self.domain.rx_ctx_cnt),
            cntr_cnt: count(self.domain.cntr_cnt),
            mr_cnt: self.domain.mr_cnt.max(1 << 20),
            max_ep_tx_ctx: 1,
            max_ep_rx_ctx: 1,
            mr_iov_limit: 1,
            caps: caps & REACH,
            tclass: self.domain.tclass,
            ..Default::default()
        };
        Self {
            caps,
            addr_format: self.format().code(),
            tx,
            rx,
            ep,
            domain,
        }
    }

    /// Primary capabilities are enabled only on request, and all of them if none is requested.
    fn enabled(&self, offered: u64) -> u64 {
        let wanted = self.wanted();
        let mut caps = wanted | offered & REACH;
        if wanted & KINDS == 0 {
            caps |= offered & KINDS;
        }
        if self.wants_gpu() {
            caps &= !FI_ATOMIC;
        }
        if wanted == 0 {
            caps |= offered;
            if self.format() == Format::Opaque {
                caps |= FI_SOURCE;
            }
        }
        for (kinds, ways) in [
            (FI_MSG | FI_TAGGED, MESSAGE_WAYS),
            (FI_RMA | FI_ATOMIC, MEMORY_WAYS),
        ] {
            if caps & kinds != 0 && caps & ways == 0 {
                caps |= ways;
            }
        }
        if caps & (FI_MSG | FI_RECV) == FI_MSG | FI_RECV {
            caps |= FI_MULTI_RECV;
        }
        caps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OFFERED: u64 = KINDS | FI_DIRECTED_RECV | FI_LOCAL_COMM;

    fn answer(caps: u64) -> Attributes {
        let hints = Attributes {
            caps,
            ..Default::default()
        };
        hints.answer(OFFERED, version(1, 17))
    }

    #[test]
    fn enables_only_the_primary_capabilities_that_are_requested() {
        assert_eq!(
            answer(0).caps,
            ALL_CAPS & !(FI_REMOTE_COMM | FI_RMA_EVENT | FI_HMEM)
        );
        assert_eq!(
            answer(FI_TAGGED).caps,
            FI_TAGGED | MESSAGE_WAYS | FI_LOCAL_COMM
        );
        let reader = answer(FI_RMA | FI_READ);
        assert_eq!((reader.tx.caps, reader.rx.caps), (FI_RMA | FI_READ, FI_RMA));
    }

    /// MPICH passes an answer back as its hints.
    #[test]
    fn an_answer_is_acceptable_as_hints() {
        let first = answer(0);
        assert_eq!(first.unmet(), None);
        assert_eq!(first.answer(OFFERED, version(1, 17)).caps, first.caps);
    }

    #[test]
    fn refuses_what_would_fail_later() {
        let changes: [fn(&mut Attributes); 4] = [
            |hints| hints.caps |= FI_TRIGGER,
            |hints| hints.addr_format = FI_SOCKADDR_IN,
            |hints| hints.tx.inject_size += 1,
            |hints| hints.tx.op_flags |= FI_COMMIT_COMPLETE,
        ];
        for change in changes {
            let mut hints = answer(0);
            change(&mut hints);
            assert!(hints.unmet().is_some());
        }
    }
}
