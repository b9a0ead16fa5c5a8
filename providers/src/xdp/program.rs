//! The XDP program, which sends one address and port to the rings and passes all else.

use crate::xdp::spec::AttachMode;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::{Errno, Result};
use tautline_hw::Field;
use zerocopy::IntoBytes;

use super::headers::{PLAIN_IPV4, udp_offset};
use super::spec::{
    Bpf, Command, Context, EtherType, Ethernet, Instruction, Ipv4, Ipv6, LinkCreate, MapCreate,
    MapUpdate, Opcode, ProgramLoad, Protocol, Udp,
};

/// What `ip link` and `bpftool` call it.
const NAME: [u8; 16] = *b"tautline\0\0\0\0\0\0\0\0";

// The registers. The first three are also a helper's arguments.
const RESULT: u8 = 0;
const FIRST: u8 = 1;
const SECOND: u8 = 2;
const THIRD: u8 = 3;
const START: u8 = 4;
const END: u8 = 5;

#[derive(Default)]
struct Assembler {
    code: Vec<Instruction>,
    /// The jumps that lead to the instructions which pass the packet on.
    exits: Vec<usize>,
}

impl Assembler {
    fn emit(&mut self, opcode: Opcode, (target, source): (u8, u8), offset: usize, immediate: u32) {
        let instruction = Instruction::new()
            .with_opcode(opcode)
            .with_target(target)
            .with_source(source)
            .with_offset(offset as u16)
            .with_immediate(immediate);
        self.code.push(instruction);
    }

    fn pass_if(&mut self, jump: Opcode, source: u8, immediate: u32) {
        self.exits.push(self.code.len());
        self.emit(jump, (RESULT, source), 0, immediate);
    }

    /// Loads the big-endian word of `size` bytes at an offset in the packet.
    fn load(&mut self, offset: usize, size: usize) {
        let load = match size {
            1 => Opcode::LOAD_8,
            2 => Opcode::LOAD_16,
            _ => Opcode::LOAD_32,
        };
        self.emit(load, (RESULT, START), offset, 0);
        if size > 1 {
            self.emit(Opcode::TO_BIG_ENDIAN, (RESULT, 0), 0, 8 * size as u32);
        }
    }

    fn require(&mut self, header: usize, field: Field, value: impl Into<u32>) {
        self.load(header + field.offset, field.size);
        let mask = (field.max() as u32) << field.shift;
        self.emit(Opcode::MASK, (RESULT, 0), 0, mask);
        self.pass_if(Opcode::JUMP_UNLESS_EQUAL_32, 0, value.into() << field.shift);
    }

    fn require_bytes(&mut self, header: usize, field: Field, bytes: &[u8]) {
        // Two at a time, since an Ethernet header leaves the rest aligned to no more.
        for (at, pair) in bytes.as_chunks().0.iter().enumerate() {
            self.load(header + field.offset + 2 * at, 2);
            let value = u16::from_be_bytes(*pair).into();
            self.pass_if(Opcode::JUMP_UNLESS_EQUAL_32, 0, value);
        }
    }

    fn finish(mut self) -> Vec<Instruction> {
        for at in std::mem::take(&mut self.exits) {
            self.code[at] = self.code[at].with_offset((self.code.len() - at - 1) as u16);
        }
        self.emit(Opcode::SET, (RESULT, 0), 0, Bpf::PASS.0);
        self.emit(Opcode::EXIT, (0, 0), 0, 0);
        self.code
    }
}

/// Packets that are fragments, have options or exceed `max_datagram` go to the kernel's socket.
fn assemble(at: SocketAddr, max_datagram: usize, map: RawFd) -> Vec<Instruction> {
    let (ip, udp) = (Ethernet::SIZE, udp_offset(at));
    let mut program = Assembler::default();
    program.emit(Opcode::LOAD_32, (START, FIRST), Context::START.offset, 0);
    program.emit(Opcode::LOAD_32, (END, FIRST), Context::END.offset, 0);
    program.emit(Opcode::COPY, (RESULT, START), 0, 0);
    program.emit(Opcode::ADD, (RESULT, 0), 0, (udp + Udp::SIZE) as u32);
    program.pass_if(Opcode::JUMP_IF_ABOVE_REGISTER, END, 0);
    match at.ip() {
        IpAddr::V4(own) => {
            program.require(0, Ethernet::ETHER_TYPE, EtherType::IPV4.0);
            program.require(ip, Ipv4::PROTOCOL, Protocol::UDP.0);
            program.require(ip, Ipv4::HEADER_WORDS, PLAIN_IPV4.header_words());
            program.require(ip, Ipv4::FRAGMENT, PLAIN_IPV4.fragment());
            program.require_bytes(ip, Ipv4::DESTINATION, &own.octets());
        }
        IpAddr::V6(own) => {
            program.require(0, Ethernet::ETHER_TYPE, EtherType::IPV6.0);
            program.require(ip, Ipv6::PROTOCOL, Protocol::UDP.0);
            program.require_bytes(ip, Ipv6::DESTINATION, &own.octets());
        }
    }
    program.require(udp, Udp::DESTINATION, at.port());
    program.load(udp + Udp::LENGTH.offset, Udp::LENGTH.size);
    program.pass_if(Opcode::JUMP_IF_ABOVE, 0, (Udp::SIZE + max_datagram) as u32);

    program.emit(Opcode::LOAD_32, (SECOND, FIRST), Context::QUEUE.offset, 0);
    program.emit(
        Opcode::LOAD_WIDE,
        (FIRST, Bpf::MAP_DESCRIPTOR.0 as u8),
        0,
        map as u32,
    );
    program.code.push(Instruction::new());
    // The verdict for a queue that has no socket.
    program.emit(Opcode::SET, (THIRD, 0), 0, Bpf::PASS.0);
    program.emit(Opcode::CALL, (0, 0), 0, Bpf::REDIRECT_MAP.0);
    program.emit(Opcode::EXIT, (0, 0), 0, 0);
    program.finish()
}

/// # Safety
///
/// Any addresses in `request` must be valid for what `command` does with them.
unsafe fn bpf(command: Command, request: &[u8]) -> Result<RawFd> {
    let command = command.0 as libc::c_int;
    // SAFETY: the kernel reads `request`, and the caller vouches for what that points to.
    match unsafe { libc::syscall(libc::SYS_bpf, command, request.as_ptr(), request.len()) } {
        -1 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        result => Ok(result as RawFd),
    }
}

/// # Safety
///
/// As [`bpf`], and `command` must return a descriptor.
unsafe fn create(command: Command, request: &[u8]) -> Result<OwnedFd> {
    // SAFETY: the caller vouches for the call, and nothing else owns the new descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, request)?)) }
}

fn address_of<T>(items: &[T]) -> u64 {
    items.as_ptr().expose_provenance() as u64
}

/// The program, and its table of one socket for each queue.
#[derive(Debug)]
pub struct Program {
    map: OwnedFd,
    code: OwnedFd,
}

/// Keeps a program on an interface. The kernel detaches it when the process ends in any way.
#[derive(Debug)]
pub struct Attachment(OwnedFd);

impl Program {
    /// `is_jumbo` tells the driver that the program can bear packets of more than one buffer.
    pub fn load(
        at: SocketAddr,
        max_datagram: usize,
        queues: usize,
        is_jumbo: bool,
    ) -> Result<Self> {
        let map = MapCreate::new()
            .with_kind(Bpf::SOCKET_MAP)
            .with_key_size(size_of::<u32>() as u32)
            .with_value_size(size_of::<RawFd>() as u32)
            .with_entries(queues as u32);
        // SAFETY: the request holds no address.
        let map = unsafe { create(Command::MAP_CREATE, map.as_bytes()) }?;
        let instructions = assemble(at, max_datagram, map.as_raw_fd());
        let load = ProgramLoad::new()
            .with_kind(Bpf::XDP_PROGRAM)
            .with_count(instructions.len() as u32)
            .with_instructions(address_of(&instructions))
            .with_licence(address_of(c"MIT OR Apache-2.0".to_bytes_with_nul()))
            .with_flags(u32::from(is_jumbo) * Bpf::HAS_FRAGMENTS.0)
            .with_name(NAME);
        // SAFETY: the kernel reads the instructions and the licence, which outlive the call.
        let code = unsafe { create(Command::PROGRAM_LOAD, load.as_bytes()) }?;
        Ok(Self { map, code })
    }

    pub fn direct(&self, queue: u32, socket: BorrowedFd<'_>) -> Result<()> {
        let (key, value) = ([queue], [socket.as_raw_fd()]);
        let update = MapUpdate::new()
            .with_map(self.map.as_raw_fd() as u32)
            .with_key(address_of(&key))
            .with_value(address_of(&value));
        // SAFETY: the kernel reads the key and the value, which have the map's sizes.
        unsafe { bpf(Command::MAP_UPDATE, update.as_bytes()) }.map(drop)
    }

    /// Attaches just above the driver if `is_generic` or that has no XDP, and otherwise in it.
    pub fn attach(&self, interface: u32, is_generic: bool) -> Result<Attachment> {
        let link = LinkCreate::new()
            .with_mode(if is_generic {
                AttachMode::GENERIC
            } else {
                AttachMode::ANY
            })
            .with_program(self.code.as_raw_fd() as u32)
            .with_interface(interface)
            .with_attachment(Bpf::XDP_ATTACHMENT);
        // SAFETY: the request holds no address.
        unsafe { create(Command::LINK_CREATE, link.as_bytes()) }.map(Attachment)
    }
}

impl Drop for Attachment {
    /// Closing is not enough, as a forked child may hold a copy.
    fn drop(&mut self) {
        // SAFETY: the request is just the descriptor.
        let _ = unsafe { bpf(Command::LINK_DETACH, self.0.as_raw_fd().as_bytes()) };
    }
}
