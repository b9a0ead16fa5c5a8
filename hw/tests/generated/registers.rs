//! Registers, on plain memory.

use tautline_hw::register::Register;
use tautline_hw::{Barrier, Registers};

use crate::nics::*;
use crate::plain::{Plain, hex};

#[test]
fn each_access_moves_one_register_in_its_byte_order() {
    let memory = Plain::new(1, 20, 0xee);
    memory.write(2, &[0x34, 0x12]);
    let block = memory.registers::<Rights>();
    assert_eq!(block.take::<RightsDrops>().value(), 0x1234);
    // SAFETY: no device is listening.
    unsafe {
        block.write(RightsControl::new().with_type(0xa));
        block.modify(|control: RightsControl| control.with_enable(true));
        block.clear(RightsEvents::new().with_value(0x40));
    }
    assert_eq!(
        memory.read(0, 20),
        hex("eeee3412 ee40eeee eeeeeeee eeeeeeee 00000a01")
    );
    assert_eq!(
        format!("{:?}", block.read::<RightsControl>()),
        "RightsControl { enable: true, type: 10 }"
    );
}

#[test]
fn a_register_carries_its_barriers() {
    assert_eq!(CxiState::BEFORE, [Barrier::DmaRead, Barrier::DmaWrite]);
    assert_eq!(
        (HfiCredits::BEFORE, HfiCredits::AFTER),
        (&[][..], &[Barrier::DmaRead][..])
    );
}

#[test]
fn a_short_null_or_misaligned_mapping_is_refused() {
    let start = Plain::new(1, 32, 0).memory.start;
    for (start, len) in [
        (start, 19),
        (start.wrapping_add(2), 20),
        (std::ptr::null_mut(), 20),
    ] {
        // SAFETY: none of these is accepted, so none is used.
        let refusal = unsafe { Registers::<Rights>::new(start, len) }
            .err()
            .unwrap();
        assert!(
            refusal.to_string().contains("20 bytes aligned to 4"),
            "{refusal}"
        );
    }
}
