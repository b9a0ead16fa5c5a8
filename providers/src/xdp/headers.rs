//! The Ethernet, IP and UDP headers round a packet.

use std::net::{IpAddr, SocketAddr};

use internet_checksum::{Checksum, checksum};
use tautline_hw::shared::{DestBuf, SourceBuf};
use zerocopy::{Immutable, IntoBytes};

use super::spec::{EtherType, Ethernet, Ipv4, Ipv6, Protocol, Udp};
use super::tables::Mac;

const HOP_LIMIT: u8 = 64;

/// The start of every whole IPv4 packet without options.
pub const PLAIN_IPV4: Ipv4 = Ipv4::new()
    .with_version(4)
    .with_header_words((Ipv4::SIZE / 4) as u8)
    .with_dont_fragment(true)
    .with_hop_limit(HOP_LIMIT)
    .with_protocol(Protocol::UDP);

/// Where the UDP header starts in a frame to or from `at`.
#[inline]
pub fn udp_offset(at: SocketAddr) -> usize {
    Ethernet::SIZE + if at.is_ipv4() { Ipv4::SIZE } else { Ipv6::SIZE }
}

/// Where the UDP payload starts.
#[inline]
pub fn datagram_offset(at: SocketAddr) -> usize {
    udp_offset(at) + Udp::SIZE
}

/// This endpoint, as packets name it.
#[derive(Debug)]
pub struct Station {
    pub mac: Mac,
    pub at: SocketAddr,
    /// A private copy of a datagram, to sum.
    pub scratch: Vec<u8>,
}

#[inline(always)]
pub fn put<'a, T: IntoBytes + Immutable>(frame: DestBuf<'a>, value: &T) -> DestBuf<'a> {
    frame.copy_from(value.as_bytes().into());
    frame.skip(size_of::<T>())
}

impl Station {
    /// Writes the headers before the `len` bytes of a datagram in a frame.
    #[inline]
    pub fn wrap(&mut self, frame: DestBuf<'_>, (mac, to): (Mac, SocketAddr), len: usize) {
        let length = (Udp::SIZE + len) as u16;
        let ethernet = Ethernet::new().with_destination(mac).with_source(self.mac);
        let mut udp = Udp::new()
            .with_source(self.at.port())
            .with_destination(to.port())
            .with_length(length);
        let rest = match (self.at.ip(), to.ip()) {
            // IPv4 lets UDP go without a checksum, and the reliability layer has a stronger one.
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let ip = PLAIN_IPV4
                    .with_length(Ipv4::SIZE as u16 + length)
                    .with_source(source.octets())
                    .with_destination(destination.octets());
                let rest = put(frame, &ethernet.with_ether_type(EtherType::IPV4));
                put(rest, &ip.with_checksum(checksum(ip.as_bytes())))
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                let ip = Ipv6::new()
                    .with_version(6)
                    .with_length(length)
                    .with_protocol(Protocol::UDP)
                    .with_hop_limit(HOP_LIMIT)
                    .with_source(source.octets())
                    .with_destination(destination.octets());
                let datagram = frame.as_source().skip(datagram_offset(to)).take(len);
                udp = udp.with_checksum(self.sum(&ip, &udp, datagram));
                put(put(frame, &ethernet.with_ether_type(EtherType::IPV6)), &ip)
            }
            _ => unreachable!("the kernel has no route from one family to the other"),
        };
        put(rest, &udp);
    }

    fn sum(&mut self, ip: &Ipv6, udp: &Udp, datagram: SourceBuf<'_>) -> [u8; 2] {
        let bytes = &mut self.scratch;
        bytes.clear();
        bytes.extend_from_slice(ip.source());
        bytes.extend_from_slice(ip.destination());
        bytes.extend_from_slice(&udp.length().to_be_bytes());
        bytes.extend_from_slice(&[0, Protocol::UDP.0]);
        bytes.extend_from_slice(udp.as_bytes());
        datagram.append_to(bytes);
        let mut sum = Checksum::new();
        sum.add_bytes(bytes);
        // Zero stands for "no checksum", and all ones is the same number.
        Some(sum.checksum())
            .filter(|sum| *sum != [0; 2])
            .unwrap_or([0xff; 2])
    }

    /// The datagram in a frame that the XDP program has matched. Checksums are not verified: a
    /// sender on this host leaves them to a NIC that never sees the frame.
    #[inline]
    pub fn unwrap<'a>(&self, frame: SourceBuf<'a>) -> Option<SourceBuf<'a>> {
        let (udp, rest) = frame.skip(udp_offset(self.at)).read::<Udp>()?;
        let len = usize::from(udp.length()).checked_sub(Udp::SIZE)?;
        rest.range(0, len)
    }

    /// Who sent such a frame.
    pub fn origin(&self, frame: SourceBuf<'_>) -> Option<SocketAddr> {
        let ip = frame.skip(Ethernet::SIZE);
        let (udp, _) = frame.skip(udp_offset(self.at)).read::<Udp>()?;
        let mut origin = self.at;
        origin.set_port(udp.source());
        origin.set_ip(match self.at {
            SocketAddr::V4(_) => (*ip.read::<Ipv4>()?.0.source()).into(),
            SocketAddr::V6(_) => (*ip.read::<Ipv6>()?.0.source()).into(),
        });
        Some(origin)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_gives_back_its_packet_unless_it_is_cut_short() {
        for (from, to) in [("10.0.0.1:7", "10.0.0.2:9"), ("[fd00::1]:7", "[fd00::2]:9")] {
            let (at, to) = (from.parse().unwrap(), to.parse().unwrap());
            let (mac, scratch) = ([1; 6], Vec::new());
            let mut station = Station { mac, at, scratch };
            let (mut frame, len) = ([7; 200], datagram_offset(to) + 5);
            station.wrap(frame[..].as_mut().into(), (mac, to), 5);
            // Ethernet pads short frames.
            let mut found = Vec::new();
            station
                .unwrap(frame[..len + 9].into())
                .unwrap()
                .append_to(&mut found);
            assert_eq!(found, [7; 5]);
            assert_eq!(station.origin(frame[..len].into()), Some(at));
            assert!((0..len).all(|cut| station.unwrap(frame[..cut].into()).is_none()));
        }
    }
}
