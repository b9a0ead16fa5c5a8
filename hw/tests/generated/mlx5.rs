//! The built-in mlx5 spec. The work requests are those that libmlx5 writes for the same calls.

use tautline_hw::ring::{BadIndex, PushError};
use zerocopy::IntoBytes;

use crate::plain::{Plain, hex};

mod spec {
    tautline_hw::provider!(builtin = "mlx5-direct");
}
use spec::*;

fn control(opcode: Opcode, counter: u64, units: u8) -> Control {
    let control = Control::new()
        .with_opcode(opcode)
        .with_counter(counter as u16);
    control
        .with_qpn(0x42)
        .with_units(units)
        .with_signalled(true)
}

fn buffer(length: u32) -> Data {
    Data::new()
        .with_length(length)
        .with_lkey(0xabcd)
        .with_address(0x1000)
}

fn remote(address: u64) -> Remote {
    Remote::new().with_address(address).with_rkey(0x99)
}

#[test]
fn a_send_and_a_read_match_the_vendor() {
    let (ring, record) = (Plain::new(4, 64, 0), Plain::new(1, 8, 0));
    let mut sq = ring.producer::<SendQueue>();

    let send = control(Opcode::SEND_IMM, sq.count(), 2).with_immediate(0x11223344);
    let inline = Inline::new().with_marker(true).with_length(8);
    sq.push_parts([send.as_bytes(), inline.as_bytes(), b"hello123"])
        .unwrap();
    let read = control(Opcode::READ, sq.count(), 3);
    sq.push_parts([
        read.as_bytes(),
        remote(0x1122334455667788).as_bytes(),
        buffer(256).as_bytes(),
    ])
    .unwrap();
    // SAFETY: no device is listening.
    unsafe { record.registers::<QpRecord>().write(sq.doorbell()) };

    assert_eq!(
        ring.read(0, 32),
        hex("0000000b 00004202 00000008 11223344 80000008 68656c6c 6f313233 00000000")
    );
    assert_eq!(
        ring.read(64, 48),
        hex(
            "00000110 00004203 00000008 00000000 11223344 55667788 00000099 00000000 00000100 0000abcd 00000000 00001000"
        )
    );
    assert_eq!(record.read(0, 8), hex("00000000 00000002"));
}

#[test]
fn a_compare_and_swap_matches_the_vendor() {
    let ring = Plain::new(4, 64, 0xee);
    let control = control(Opcode::COMPARE_SWAP, 0, 4);
    let operands = Atomic::new().with_operand(2).with_compare(1);
    let (remote, result) = (remote(0x2000), buffer(8));
    let parts = [
        control.as_bytes(),
        remote.as_bytes(),
        operands.as_bytes(),
        result.as_bytes(),
    ];
    ring.producer::<SendQueue>().push_parts(parts).unwrap();
    let expected = "00000011 00004204 00000008 00000000 00000000 00002000 00000099 00000000 \
                    00000000 00000002 00000000 00000001 00000008 0000abcd 00000000 00001000";
    assert_eq!(ring.read(0, 64), hex(expected));
}

#[test]
fn a_request_wraps_past_the_end_once_there_is_room() {
    let ring = Plain::new(4, 64, 0);
    let mut sq = ring.producer::<SendQueue>();
    let payload: Vec<u8> = (1..=100).collect();
    let parts = [&[0xcc; 20][..], &payload];
    for _ in 0..3 {
        sq.push(Control::new()).unwrap();
    }
    assert_eq!(sq.push_parts(parts), Err(PushError::Full));
    assert_eq!(sq.push_parts([&[0; 257]]), Err(PushError::TooLong));
    sq.release(1).unwrap();
    sq.push_parts(parts).unwrap();
    assert_eq!(
        [ring.read(192, 64), ring.read(0, 56)].concat(),
        parts.concat()
    );
    assert_eq!((sq.count(), sq.offset(), sq.free()), (5, 64, 0));
}

#[test]
fn the_block_counter_wraps_at_16_bits() {
    let ring = Plain::new(8, 64, 0);
    let mut sq = ring.producer::<SendQueue>();
    for _ in 0..65534 {
        sq.push(Control::new()).unwrap();
        sq.release(1).unwrap();
    }
    sq.push_parts([&[0; 4 * 64]]).unwrap();
    assert_eq!(sq.doorbell().count(), 2);
    sq.release_to_count(1, Completion::COUNTER).unwrap();
    assert_eq!(sq.free(), 7);
    for impossible in [0, 3, 65535] {
        assert_eq!(
            sq.release_to_count(impossible, Completion::COUNTER),
            Err(BadIndex)
        );
    }
    assert_eq!((sq.release(2), sq.free()), (Err(BadIndex), 7));
}

#[test]
fn completions_follow_the_owner_bit_in_both_slot_sizes() {
    for stride in [64, 128] {
        let ring = Plain::new(4, stride, 0);
        let last_byte = |slot: usize| (slot + 1) * stride - 1;
        // As libmlx5 leaves them: the owner bit is already right for the first lap.
        (0..4).for_each(|slot| ring.write(last_byte(slot), &[0xf0]));
        let mut cq = ring.consumer::<CompletionQueue>();
        for index in 0..13u8 {
            assert_eq!(cq.pop(), None, "entry {index}");
            ring.write(
                last_byte(usize::from(index % 4)) - 3,
                &[0, index, 0, 0x20 | (index / 4 % 2)],
            );
            let completion = cq.pop().unwrap();
            assert_eq!(
                (completion.outcome(), completion.counter()),
                (Outcome::RECEIVED, index.into())
            );
        }
        assert_eq!(cq.doorbell().as_bytes(), [0, 0, 0, 13]);
    }
}
