//! The rings of other NICs. Byte strings are what libefa and libpsm2 write for the same calls.

use tautline_hw::Stamped;
use tautline_hw::ring::{BadIndex, Consumer, Memory, Producer, PushError};
use zerocopy::IntoBytes;

use crate::nics::*;
use crate::plain::{Plain, hex};

#[test]
fn efa_sends_are_whole_entries_with_a_phase() {
    let ring = Plain::new(2, 64, 0xee);
    let mut sq = ring.producer::<EfaSends>();
    let mut send = EfaSend::new()
        .with_marker(true)
        .with_flags(7)
        .with_qp(0x55)
        .with_qkey(0x66)
        .with_handle(0x77);
    send = send
        .with_has_immediate(true)
        .with_immediate(0x11223344)
        .with_inline(true)
        .with_length(8);
    send.payload_mut()[..8].copy_from_slice(b"hello123");

    sq.push(send).unwrap();
    let expected = [
        hex("0000b01c 55000800 44332211 77000000 66000000"),
        vec![0; 12],
        hex("68656c6c 6f313233"),
        vec![0; 24],
    ];
    assert_eq!(ring.read(0, 64), expected.concat());

    sq.push(send).unwrap();
    assert_eq!(sq.push(send), Err(PushError::Full));
    sq.release(1).unwrap();
    sq.push(send).unwrap();
    assert_eq!([ring.read(3, 1), ring.read(67, 1)], [[0x1d], [0x1c]]);
    assert_eq!(sq.doorbell().as_bytes(), [3, 0, 0, 0]);
}

#[test]
fn both_ends_agree_on_the_phase_for_any_number_of_slots() {
    for slots in 1..=9 {
        let ring = Plain::new(slots, 32, 0);
        let (mut producer, mut consumer) = (
            ring.producer::<EfaCompletions>(),
            ring.consumer::<EfaCompletions>(),
        );
        let mut random = fastrand::Rng::with_seed(slots.into());
        for _ in 0..500 {
            let (pushed, popped) = (producer.count(), consumer.count());
            let entry = |index: u64| {
                EfaCompletion::new()
                    .with_request(index as u16)
                    .with_immediate(!index as u32)
            };
            if random.bool() {
                assert_eq!(
                    producer.push(entry(pushed)).is_ok(),
                    pushed - popped < slots.into()
                );
            } else {
                let expected =
                    (popped < pushed).then(|| EfaCompletions::stamp(entry(popped), popped, slots));
                assert_eq!(consumer.pop(), expected);
                producer.release(expected.is_some().into()).unwrap();
            }
        }
    }
}

fn hfi_blocks(plain: &Plain, alias: &Plain) -> Producer<HfiBlocks> {
    // SAFETY: the memory is never freed, and no device acts on it.
    unsafe { Producer::with_alias(plain.memory, alias.memory.start) }.unwrap()
}

#[test]
fn an_hfi_header_mixes_byte_orders_and_goes_to_the_alias() {
    let (plain, alias) = (Plain::new(5, 64, 0xee), Plain::new(5, 64, 0xee));
    let header = HfiHeader::new()
        .with_dwords(0x10)
        .with_next_header(2)
        .with_dlid(2)
        .with_packet_dwords(15)
        .with_slid(1);
    let header = header
        .with_opcode(0xc1)
        .with_pkey(0x8001)
        .with_qp(0x80)
        .with_context(9)
        .with_version(1)
        .with_jkey(0x1234);
    hfi_blocks(&plain, &alias).push(header).unwrap();

    let expected =
        hex("10000000 00000000 00020002 000f0001 c1008001 00800009 00000000 00000040 34120000");
    assert_eq!(
        alias.read(0, 65),
        [expected, vec![0; 28], vec![0xee]].concat()
    );
    assert_eq!(plain.read(0, 320), [0xee; 320]);
}

#[test]
fn write_only_packets_fill_whole_blocks_however_they_are_split() {
    const LEN: usize = 5 * 64;
    let (plain, alias) = (Plain::new(5, 64, 0), Plain::new(5, 64, 0));
    let mut pio = hfi_blocks(&plain, &alias);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let longest = random.choice([4, 12, 80]).unwrap();
        let parts = [(); 4].map(|()| {
            (0..random.usize(..=longest))
                .map(|_| random.u8(1..200))
                .collect::<Vec<_>>()
        });
        let mut packet = parts.concat();
        packet.resize(packet.len().next_multiple_of(64), 0);
        let mut expected = [[0xee; LEN]; 2];
        for (index, byte) in packet.iter().enumerate() {
            expected[usize::from(index < 64)][(pio.offset() + index) % LEN] = *byte;
        }

        plain.write(0, &[0xee; LEN]);
        alias.write(0, &[0xee; LEN]);
        pio.push_parts(parts.each_ref().map(Vec::as_slice)).unwrap();
        assert_eq!([plain.read(0, LEN), alias.read(0, LEN)], expected);
        assert_eq!(pio.free() as usize, 5 - packet.len() / 64);
        pio.release_to_count(pio.count() % 2048, HfiCredits::FREED)
            .unwrap();
    }
    assert!(pio.count() > 2048, "the credit counter never wrapped");
}

#[test]
fn hfi_headers_count_from_1_to_13_at_the_end_of_a_slot() {
    let ring = Plain::new(6, 128, 0);
    let mut queue = ring.consumer::<HfiHeaders>();
    for index in 0..40u8 {
        let slot = usize::from(index % 6) * 128;
        assert!(!queue.is_ready(), "entry {index}");
        ring.write(slot, &[index]);
        ring.write(slot + 123, &[(index % 13 + 1) << 4]);
        let (flags, view) = queue.peek().unwrap();
        assert_eq!((flags.sequence(), view.len()), (index % 13 + 1, 128));
        assert_eq!(view.read::<u8>().unwrap().0, index);
        queue.advance();
        assert_eq!(queue.doorbell().value(), u64::from((index + 1) % 6) * 32);
    }
}

#[test]
fn cxi_commands_wrap_to_the_end_of_the_status_and_leave_a_slot_free() {
    let ring = Plain::new(16, 32, 0xee);
    let mut queue = ring.producer::<CxiCommands>();
    assert_eq!(queue.doorbell().value(), 4);
    for fill in 1..=3 {
        queue.push_parts([&[fill; 64]]).unwrap();
    }
    assert_eq!(queue.push(CxiCommand::new()), Err(PushError::Full));
    assert_eq!(queue.doorbell().value(), 7);

    queue.release_to_offset(6 * 64).unwrap();
    for impossible in [0, 5 * 64, 6 * 64 + 1, 7 * 64 + 32, 8 * 64, usize::MAX] {
        assert_eq!(
            queue.release_to_offset(impossible),
            Err(BadIndex),
            "{impossible}"
        );
    }
    queue.push_parts([&[4; 64], &[5; 64]]).unwrap();
    assert_eq!(queue.doorbell().value(), 5);
    assert_eq!(
        ring.read(0, 512),
        [&[0xee; 256][..], &[5; 64], &[2; 64], &[3; 64], &[4; 64]].concat()
    );
    queue.release_to_offset(4 * 64).unwrap();
    assert_eq!(queue.free(), 4);
}

#[test]
fn cxi_events_vary_in_length_and_are_zeroed() {
    let ring = Plain::new(12, 16, 0);
    ring.write(0, &[0xee; 64]);
    let mut queue = ring.consumer::<CxiEvents>();
    for (offset, size_code, read_pointer) in
        [(64, 1, 1), (80, 1, 1), (96, 2, 2), (128, 3, 1), (64, 3, 2)]
    {
        assert!(!queue.is_ready());
        let len = 8 << size_code;
        ring.write(offset, &vec![0xff; len]);
        ring.write(offset + 14, &[size_code]);
        let (event, view) = queue.peek().unwrap();
        assert_eq!((event.size_code(), view.len()), (size_code, 192 - offset));
        queue.advance_by(len).unwrap();
        assert_eq!(ring.read(0, 192), [&[0xee; 64][..], &[0; 128]].concat());
        assert_eq!(queue.doorbell().read_pointer(), read_pointer);
    }
    assert_eq!(
        [0, 129].map(|len| queue.advance_by(len)),
        [Err(BadIndex); 2]
    );
}

#[test]
fn unsuitable_memory_is_refused_with_its_cause() {
    let plain = Plain::new(32, 128, 0);
    let memory = |slots, stride| Memory {
        slots,
        stride,
        ..plain.memory
    };
    let misaligned = Memory {
        start: plain.memory.start.wrapping_add(4),
        ..memory(4, 64)
    };
    // SAFETY: none of these is accepted, so none is used.
    let refusals = unsafe {
        [
            (
                Producer::<EfaSends>::new(misaligned).err(),
                "not a multiple of 8",
            ),
            (
                Producer::<EfaSends>::new(memory(4, 128)).err(),
                "needs slots of 64 bytes",
            ),
            (
                Producer::<EfaSends>::new(memory(0, 64)).err(),
                "at least 1 slots",
            ),
            (
                Producer::<CxiCommands>::new(memory(10, 32)).err(),
                "at least 11 slots",
            ),
            (
                Consumer::<EfaCompletions>::new(memory(4, 8)).err(),
                "hold 16",
            ),
            (
                Consumer::<EfaCompletions>::new(memory(4, 1 << 62)).err(),
                "address space",
            ),
            (
                Consumer::<HfiHeaders>::new(memory(26, 128)).err(),
                "repeat the sequence",
            ),
        ]
    };
    for (refusal, cause) in refusals {
        let message = refusal.expect(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
}
