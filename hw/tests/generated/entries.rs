use tautline_descriptor::{Caps, Status};
use tautline_hw::{Endian, Field, Stamped};
use zerocopy::IntoBytes;

mod sample {
    tautline_hw::provider!(path = "tests/generated/sample.toml");
}
use sample::{Fifo, Marker, SPEC, Slot};

#[test]
fn the_spec_becomes_constants() {
    assert_eq!(
        (SPEC.name, SPEC.status, SPEC.wire_id),
        ("sample", Status::Beta, 200)
    );
    assert_eq!(SPEC.caps, Caps::MSG | Caps::LOCAL_COMM);
    assert_eq!(
        SPEC.offered().to_string(),
        "msg,tagged,directed_recv,rma,atomic,local_comm"
    );
    assert_eq!(
        const { SPEC.limit("max_frame") },
        Some(sample::limits::MAX_FRAME)
    );
    assert_eq!(SPEC.limit("max"), None);
}

#[test]
fn fields_land_where_the_spec_says() {
    let slot = Slot::new()
        .with_stamp(0x0102)
        .with_flag(true)
        .with_marker(Marker::WAKE)
        .with_type(0x0a0b0c)
        .with_nid(0xdef)
        .with_word(0x1122334455667788)
        .with_payload([9; 48]);
    let head = [
        2, 1, 3, 0xa, 0xb, 0xc, 0xf0, 0xde, 0x88, 0x77, 0x66, 0x55, 0x44, 0x33, 0x22, 0x11,
    ];
    assert_eq!(slot.as_bytes(), [&head[..], &[9; 48]].concat());
    assert_eq!(
        (slot.stamp(), slot.flag(), slot.marker()),
        (0x0102, true, Marker::WAKE)
    );
    assert_eq!(
        (slot.r#type(), slot.nid(), slot.payload()),
        (0x0a0b0c, 0xdef, &[9; 48])
    );
}

#[test]
fn an_oversized_value_spares_the_neighbours() {
    let slot = Slot::new().with_marker(Marker(0xff)).with_type(u32::MAX);
    assert_eq!(slot.as_bytes()[..8], [0, 0, 0xfe, 0xff, 0xff, 0xff, 0, 0]);
    assert_eq!(Slot::MARKER.max(), 127);
}

#[test]
fn a_sequence_skips_the_value_of_fresh_memory() {
    let stamps = [0, 65534, 65535].map(|index| Fifo::stamp(Slot::new(), index, 64).stamp());
    assert_eq!(stamps, [1, 65535, 1]);
    assert!(!Fifo::is_ready(&Slot::new(), 65535, 64));
    assert!(Fifo::is_ready(&Slot::new().with_stamp(3), 2, 64));
}

#[test]
fn any_field_agrees_with_setting_one_bit_at_a_time() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let mut bytes: Vec<_> = (0..random.usize(8..=20)).map(|_| random.u8(..)).collect();
        let (size, value) = (random.usize(1..=8), random.u64(..));
        let (offset, shift) = (
            random.usize(..=bytes.len() - size),
            random.u32(..size as u32 * 8),
        );
        let width = random.u32(1..=size as u32 * 8 - shift);
        let endian = random.choice([Endian::Little, Endian::Big]).unwrap();
        let field = Field {
            name: "any",
            offset,
            size,
            shift,
            width,
            endian,
        };

        let mut expected = bytes.clone();
        for bit in 0..width {
            let (significance, place) = ((shift + bit) as usize / 8, (shift + bit) % 8);
            let byte = match endian {
                Endian::Little => &mut expected[offset + significance],
                Endian::Big => &mut expected[offset + size - 1 - significance],
            };
            *byte = *byte & !(1 << place) | ((value >> bit & 1) as u8) << place;
        }
        field.set(&mut bytes, value);
        assert_eq!(bytes, expected, "{field:?}");
        assert_eq!(field.get(&bytes), value & field.max(), "{field:?}");
    }
}

#[test]
fn capabilities_parse_as_people_type_them() {
    assert_eq!(
        " FI_MSG|Wait_FD, rma  atomic,".parse(),
        Ok(Caps::MSG | Caps::WAIT_FD | Caps::RMA | Caps::ATOMIC)
    );
    assert_eq!("".parse(), Ok(Caps::NONE));
    let message = "msg,rdma".parse::<Caps>().unwrap_err().to_string();
    assert!(
        message.contains(r#""rdma"; expected one of: msg, tagged,"#),
        "{message}"
    );
}
