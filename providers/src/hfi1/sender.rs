//! Sending by programmed I/O.

use tautline_hw::ring::{Memory, Producer};
use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_hw::{Barrier, Registers};
use tautline_transport::datagram::Header;
use tautline_transport::{Busy, OpenError};

use super::context::{Context, unusable};
use super::packet::{BLOCK, CRC, DWORD, PBC, Path};
use super::port::Settings;
use super::spec::{
    Credit, CreditWord, IfaceAddress, Kdeth, NextHeader, Opcode, Packet, SendBlocks,
};

/// The send context.
pub struct Sender {
    blocks: Producer<SendBlocks>,
    credits: Registers<Credit>,
    /// What all packets have in common.
    template: Packet,
    /// The blocks of the longest packet.
    longest: u32,
    /// Whether a packet was refused since the last sleep.
    starved: bool,
}

impl Sender {
    /// # Safety
    ///
    /// The context must be new, must outlive the sender's use, and must have no other.
    pub unsafe fn new(context: &Context, own: &IfaceAddress) -> Result<Self, OpenError> {
        let template = Packet::new()
            .with_next_header(NextHeader::BASE_TRANSPORT)
            .with_from_lid(own.lid())
            .with_opcode(Opcode::TAUTLINE)
            .with_partition_key(own.partition_key())
            .with_queue_pair(context.base().queue_pair() as u8)
            .with_from_context(own.context())
            .with_version(Kdeth::CURRENT)
            .with_job_key(own.job_key());
        // SAFETY: the caller vouches for the context, whose credit word is only read.
        let (blocks, credits) = unsafe {
            let credits = context.credits.registers(context.base().credits())?;
            (empty_ring(context)?, credits)
        };
        Ok(Self {
            blocks,
            credits,
            template,
            longest: blocks_for(own.max_body().into()),
            starved: false,
        })
    }

    /// Starts again at the first block.
    ///
    /// # Safety
    ///
    /// The context must be this sender's, and must just have been reset.
    pub unsafe fn restart(&mut self, context: &Context) -> Result<(), OpenError> {
        // SAFETY: the caller vouches for the context.
        self.blocks = unsafe { empty_ring(context) }?;
        Ok(())
    }

    pub fn use_lane(&mut self, port: &Settings) {
        self.template = (self.template)
            .with_lane(port.lane)
            .with_class_low(port.class)
            .with_class_high(port.class >> Packet::CLASS_LOW.width != 0);
    }

    #[inline(always)]
    pub fn send(&mut self, to: &Path, header: &Header, body: SourceBuf<'_>) -> Result<(), Busy> {
        if body.len() > Packet::SHORT_BODY.size {
            return self.send_long(to, header, body);
        }
        let mut short_body = [0; Packet::SHORT_BODY.size];
        DestBuf::from(&mut short_body[..]).copy_from(body);
        let packet = self.first_block(to, header, body.len(), 0)?;
        (self.blocks)
            .push_with_body(packet.with_short_body(short_body), SourceBuf::EMPTY)
            .map_err(|_| Busy)
    }

    fn send_long(&mut self, to: &Path, header: &Header, body: SourceBuf<'_>) -> Result<(), Busy> {
        let packet = self.first_block(to, header, body.len(), body.len())?;
        self.blocks.push_with_body(packet, body).map_err(|_| Busy)
    }

    /// Makes room for a packet of which `following` bytes come after the first block.
    #[inline(always)]
    fn first_block(
        &mut self,
        to: &Path,
        header: &Header,
        body_len: usize,
        following: usize,
    ) -> Result<Packet, Busy> {
        let dwords = (BLOCK + following).div_ceil(DWORD);
        let needed = blocks_for(following);
        // The NIC returns credits in batches. So that the longest packet never waits for a batch to
        // fill, one that leaves too little room for it asks for them at once.
        let scarce = self.blocks.free() < needed + self.longest && self.collect_credits(needed)?;
        Ok((self.template)
            .with_block_dwords(dwords as u16)
            .with_return_credits(scarce)
            .with_to_lid(to.lid)
            .with_wire_dwords((dwords - (PBC - CRC) / DWORD) as u16)
            .with_to_context(to.context)
            .with_body_len(body_len as u16)
            .with_header(*header))
    }

    /// Says whether credits are still scarce, given that there are enough for `needed` blocks.
    #[inline(never)]
    fn collect_credits(&mut self, needed: u32) -> Result<bool, Busy> {
        let word: CreditWord = self.credits.read();
        let freed = word.freed().into();
        let sound =
            !word.halted() && (self.blocks.release_to_count(freed, CreditWord::FREED)).is_ok();
        if !sound || self.blocks.free() < needed {
            // The blocks that would earn the credits may still be in the processor.
            self.flush();
            self.starved = true;
            return Err(Busy);
        }
        Ok(self.blocks.free() < needed + self.longest)
    }

    #[inline(always)]
    pub fn flush(&self) {
        Barrier::WcFlush.issue();
    }

    pub fn is_halted(&self) -> bool {
        self.credits.read::<CreditWord>().halted()
    }

    pub fn take_starved(&mut self) -> bool {
        std::mem::take(&mut self.starved)
    }
}

#[inline(always)]
fn blocks_for(following: usize) -> u32 {
    1 + following.div_ceil(BLOCK) as u32
}

/// # Safety
///
/// As [`Sender::new`].
unsafe fn empty_ring(context: &Context) -> Result<Producer<SendBlocks>, OpenError> {
    let memory = Memory {
        start: context.blocks.start(),
        slots: context.info().credits().into(),
        stride: BLOCK,
    };
    // SAFETY: both mappings have that many blocks, and a packet names no memory of this host.
    unsafe { Producer::with_alias(memory, context.first_blocks.start()) }.map_err(unusable)
}
