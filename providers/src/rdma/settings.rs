//! What a site may set for its fabric: the partition, the classes of service, the timeout and the
//! number of connections.

use std::ops::RangeInclusive;

use tautline_transport::OpenError;

const PKEY: &str = "TAUTLINE_IB_PKEY";
/// Set in the key of a partition's full member. Two limited members cannot talk.
const FULL_MEMBER: u16 = 0x8000;

/// The variables' values, where they are set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    partition: Option<u16>,
    /// InfiniBand's service level.
    pub service_level: Option<u8>,
    /// The IP header's traffic class on RoCE, and the routing header's on InfiniBand.
    pub traffic_class: Option<u8>,
    /// The exponent of the time after which a NIC sends a packet again.
    pub timeout: Option<u8>,
    /// How many peers get a reliable connection.
    pub connections: Option<u16>,
}

impl Settings {
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self, OpenError> {
        let number = |name: &str, range: RangeInclusive<u16>| {
            let text = variable(name).unwrap_or_default().trim().to_lowercase();
            if text.is_empty() {
                return Ok(None);
            }
            let value = match text.strip_prefix("0x") {
                Some(digits) => u16::from_str_radix(digits, 16),
                None => text.parse(),
            };
            match value {
                Ok(value) if range.contains(&value) => Ok(Some(value)),
                _ => Err(OpenError(format!(
                    "{name} is {text:?}; use a number from {} to {}, or in hexadecimal after 0x",
                    range.start(),
                    range.end()
                ))),
            }
        };
        let byte = |name, range| Ok(number(name, range)?.map(|value| value as u8));
        Ok(Self {
            partition: number(PKEY, 1..=u16::MAX)?,
            service_level: byte("TAUTLINE_IB_SL", 0..=15)?,
            traffic_class: byte("TAUTLINE_IB_TRAFFIC_CLASS", 0..=255)?,
            timeout: byte("TAUTLINE_IB_TIMEOUT", 1..=31)?,
            connections: number("TAUTLINE_IB_CONNECTIONS", 0..=u16::MAX)?,
        })
    }

    /// The index of the key to use in a port's table: the partition that was named, or else the
    /// first of which the port is a full member. A table that cannot be read leaves the first.
    pub fn key_index(&self, device: &str, table: &[u16]) -> Result<u16, OpenError> {
        let keys = || (0..).zip(table).filter(|(_, key)| *key & !FULL_MEMBER != 0);
        let is_wanted = |key: u16| match self.partition {
            Some(partition) => (key ^ partition) & !FULL_MEMBER == 0,
            None => key & FULL_MEMBER != 0,
        };
        let wanted = keys().filter(|(_, key)| is_wanted(**key));
        if let Some((index, _)) = wanted.min_by_key(|(_, key)| *key & FULL_MEMBER == 0) {
            return Ok(index);
        }
        let known = Vec::from_iter(keys().map(|(_, key)| format!("{key:#06x}"))).join(", ");
        match self.partition {
            None if table.is_empty() => Ok(0),
            None => Err(OpenError(format!(
                "{device} is a full member of no partition (it has: {known}); ask the fabric's \
                 administrator, or name one in {PKEY} if its peers are full members"
            ))),
            Some(partition) => Err(OpenError(format!(
                "{PKEY} is {partition:#06x}, and {device} is not in that partition (it has: {known})"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings, String> {
        Settings::read(|asked| (asked == name).then(|| value.into())).map_err(|error| error.0)
    }

    #[test]
    fn picks_a_full_membership_or_the_named_partition() {
        let table = [0x7fff, 0x8000, 0x0002, 0x8001, 0x8002];
        let index = |value, table: &[u16]| with(PKEY, value).unwrap().key_index("hca", table);
        assert_eq!(index(" ", &table), Ok(3));
        assert_eq!(index("0X0002\r\n", &table), Ok(4));
        assert_eq!(index("65535", &table), Ok(0));
        assert_eq!(index("", &[]), Ok(0));
        assert!(
            index("", &table[..3])
                .unwrap_err()
                .0
                .contains("0x7fff, 0x0002")
        );
        assert!(index("3", &table).unwrap_err().0.contains("is 0x0003"));
    }

    #[test]
    fn names_a_value_out_of_range() {
        assert_eq!(
            with("TAUTLINE_IB_SL", "15").unwrap().service_level,
            Some(15)
        );
        for value in ["16", "-1", "high"] {
            assert!(
                with("TAUTLINE_IB_SL", value)
                    .unwrap_err()
                    .contains("0 to 15")
            );
        }
    }
}
