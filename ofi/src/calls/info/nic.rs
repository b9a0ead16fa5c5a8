//! The description of a domain's NIC, by which programs pick the one nearest to a CPU or a GPU.

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

use tautline::select::{Fabric, Port};
use tautline_abi::libfabric::*;

use super::heap::{boxed, string};
use crate::calls::{closing_with, copy_text_out, text};

/// `fi_ops` with its next slot, which no other object of ours fills.
#[repr(C)]
struct Ops {
    base: fi_ops,
    tostr: unsafe extern "C" fn(*const fid, *mut c_char, usize) -> c_int,
}

static OPS: Ops = Ops {
    base: fi_ops {
        size: size_of::<Ops>(),
        control,
        ..closing_with(close)
    },
    tostr,
};

pub unsafe fn describe(port: &Port) -> *mut fid_nic {
    let (hardware, details) = (&port.hardware, port.details());
    let optional = |text: Option<&str>| text.map_or(null_mut(), string);
    let detail = |names: &[&str]| {
        let found = details.attributes.iter().find(|it| names.contains(&it.0));
        optional(found.map(|(_, value)| value.as_str()))
    };
    let ids = hardware.pci_id.as_deref().and_then(|id| id.split_once(':'));
    let hex = |id: Option<&str>| optional(id.map(|id| format!("0x{id}")).as_deref());
    let pci = hardware.bus_address.as_deref().and_then(pci_address);
    let device = fi_device_attr {
        name: string(&port.name),
        device_id: hex(ids.map(|(_, device)| device)),
        device_version: null_mut(),
        vendor_id: hex(ids.map(|(vendor, _)| vendor)),
        driver: optional(hardware.driver.as_deref()),
        firmware: detail(&["firmware"]),
    };
    let bus = fi_bus_attr {
        bus_type: pci.map_or(FI_BUS_UNSPEC, |_| FI_BUS_PCI),
        pci: pci.unwrap_or_default(),
    };
    let link = fi_link_attr {
        address: detail(&["mac", "gid", "nid"]),
        mtu: details.mtu.unwrap_or(0) as usize,
        speed: port.rate_mbps.unwrap_or(0) as usize * 1_000_000,
        state: FI_LINK_UP,
        // These two are the names that libfabric's manual gives.
        network_type: string(&match port.fabric {
            Fabric::Ethernet | Fabric::Roce | Fabric::Iwarp => "Ethernet".into(),
            Fabric::Infiniband => "InfiniBand".into(),
            other => other.to_string(),
        }),
    };
    assemble(device, bus, link)
}

unsafe fn assemble(device: fi_device_attr, bus: fi_bus_attr, link: fi_link_attr) -> *mut fid_nic {
    boxed(fid_nic {
        fid: fid {
            fclass: FI_CLASS_NIC,
            context: null_mut(),
            ops: (&raw const OPS).cast(),
        },
        device_attr: boxed(device),
        bus_attr: boxed(bus),
        link_attr: boxed(link),
        prov_attr: null_mut(),
    })
}

/// Reads `0000:3b:00.1`.
fn pci_address(text: &str) -> Option<fi_pci_attr> {
    let mut parts = text.split([':', '.']);
    let mut next = || u16::from_str_radix(parts.next()?, 16).ok();
    Some(fi_pci_attr {
        domain_id: next()?,
        bus_id: next()?.try_into().ok()?,
        device_id: next()?.try_into().ok()?,
        function_id: next()?.try_into().ok()?,
    })
}

unsafe fn parts(nic: *const fid) -> (fi_device_attr, fi_bus_attr, fi_link_attr) {
    let nic = &*nic.cast::<fid_nic>();
    (*nic.device_attr, *nic.bus_attr, *nic.link_attr)
}

fn strings<'a>(
    device: &'a mut fi_device_attr,
    link: &'a mut fi_link_attr,
) -> [&'a mut *mut c_char; 8] {
    [
        &mut device.name,
        &mut device.device_id,
        &mut device.device_version,
        &mut device.vendor_id,
        &mut device.driver,
        &mut device.firmware,
        &mut link.address,
        &mut link.network_type,
    ]
}

unsafe extern "C" fn close(nic: *mut fid) -> c_int {
    let (mut device, _, mut link) = parts(nic);
    for string in strings(&mut device, &mut link) {
        libc::free(string.cast());
    }
    let whole = *nic.cast::<fid_nic>();
    libc::free(whole.device_attr.cast());
    libc::free(whole.bus_attr.cast());
    libc::free(whole.link_attr.cast());
    libc::free(nic.cast());
    0
}

unsafe extern "C" fn control(nic: *mut fid, command: c_int, copy: Void) -> c_int {
    if command != FI_DUP {
        return -FI_ENOSYS;
    }
    let (mut device, bus, mut link) = parts(nic);
    for string in strings(&mut device, &mut link) {
        if !string.is_null() {
            *string = libc::strdup(*string);
        }
    }
    *copy.cast() = assemble(device, bus, link);
    0
}

/// Appends to the text in `to`, which has `room` bytes left. The keys are libfabric's own.
unsafe extern "C" fn tostr(nic: *const fid, to: *mut c_char, mut room: usize) -> c_int {
    let (device, bus, link) = parts(nic);
    let mut lines = String::from("    nic:\n");
    let mut section = |name: &str, values: &[(&str, String)]| {
        lines += &format!("        {name}:\n");
        for (key, value) in values {
            lines += &format!("            {key}: {value}\n");
        }
    };
    let shown = |value| text(value).map_or("(null)".into(), |it| it.escape_debug().to_string());
    let values = [
        ("name", shown(device.name)),
        ("device_id", shown(device.device_id)),
        ("vendor_id", shown(device.vendor_id)),
        ("driver", shown(device.driver)),
        ("firmware", shown(device.firmware)),
    ];
    section("fi_device_attr", &values);
    let values = [
        ("bus_type", "FI_BUS_PCI".into()),
        ("domain_id", bus.pci.domain_id.to_string()),
        ("bus_id", bus.pci.bus_id.to_string()),
        ("device_id", bus.pci.device_id.to_string()),
        ("function_id", bus.pci.function_id.to_string()),
    ];
    match bus.bus_type {
        FI_BUS_PCI => section("fi_bus_attr", &values),
        _ => section("fi_bus_attr", &[("bus_type", "FI_BUS_UNKNOWN".into())]),
    }
    let values = [
        ("address", shown(link.address)),
        ("mtu", link.mtu.to_string()),
        ("speed", link.speed.to_string()),
        ("state", "FI_LINK_UP".into()),
        ("network_type", shown(link.network_type)),
    ];
    section("fi_link_attr", &values);
    copy_text_out(lines.as_bytes(), to.add(libc::strlen(to)), &mut room);
    0
}

#[cfg(test)]
mod tests {
    use tautline::select::Inventory;

    use super::*;

    #[test]
    fn a_copy_has_the_pci_details_and_outlives_its_original() {
        let mut port = Inventory::host().ports()[0].clone();
        port.hardware.pci_id = Some("15b3:101b".into());
        port.hardware.bus_address = Some("0001:3b:1f.2".into());
        port.rate_mbps = Some(200_000);
        let mut shown = [0; 1024];
        // SAFETY: each object is used until it is closed, and the text has its room.
        let shown = unsafe {
            let (original, mut copy) = (describe(&port).cast(), null_mut::<fid>());
            assert_eq!(control(original, FI_DUP, (&raw mut copy).cast()), 0);
            close(original);
            tostr(copy, shown.as_mut_ptr(), shown.len());
            close(copy);
            text(shown.as_ptr()).unwrap()
        };
        let shown = Vec::from_iter(shown.split_whitespace()).join(" ");
        for part in [
            "device_id: 0x101b vendor_id: 0x15b3",
            "FI_BUS_PCI domain_id: 1 bus_id: 59 device_id: 31 function_id: 2",
            "speed: 200000000000",
        ] {
            assert!(shown.contains(part), "{shown}");
        }
    }
}
