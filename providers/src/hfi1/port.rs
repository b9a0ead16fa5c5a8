//! What the subnet manager has set on a port, as sysfs shows it.

use std::fs;

use tautline_transport::{Device, OpenError};

use super::spec::Partition;

/// The bit of a partition key that lets its holder talk to every other member.
const FULL_MEMBER: u16 = 0x8000;
/// The management partition, which no user may join, and the mask of a key's number.
const MANAGEMENT: u16 = 0x7fff;

/// One port of an hfi1 device.
pub struct Port {
    name: String,
    folder: String,
}

/// A port's address, and how service level 0 travels.
pub struct Settings {
    pub lid: u16,
    pub class: u8,
    pub lane: u8,
    pub mtu: usize,
}

impl Port {
    pub fn new(device: &Device) -> Self {
        let (name, number) = (device.name.clone(), device.port.unwrap_or(1));
        let folder = format!("/sys/class/infiniband/{name}/ports/{number}");
        Self { name, folder }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn settings(&self) -> Result<Settings, OpenError> {
        let name = &self.name;
        let state = self.text("state")?;
        if !state.contains("ACTIVE") {
            return Err(OpenError(format!(
                "the port of {name} is not active ({state}); check the cable and the subnet manager"
            )));
        }
        let lid = self.number("lid")?;
        if lid == 0 {
            return Err(OpenError(format!(
                "{name} has no LID; start the subnet manager, opafm"
            )));
        }
        let class = self.number("sl2sc/0")?;
        let lane = self.number(&format!("sc2vl/{class}"))?;
        let mtu = self.number(&format!("vl2mtu/{lane}"))?;
        Ok(Settings {
            lid,
            class,
            lane,
            mtu,
        })
    }

    /// The usual partition for applications, or else the first with full membership.
    pub fn partition_key(&self) -> Result<Partition, OpenError> {
        (0..)
            .map_while(|index| self.number(&format!("pkeys/{index}")).ok())
            .filter(|key| key & FULL_MEMBER != 0 && !matches!(key & MANAGEMENT, 0 | MANAGEMENT))
            .map(Partition)
            .min_by_key(|key| *key != Partition::APPLICATION)
            .ok_or_else(|| {
                OpenError(format!(
                    "{} is a full member of no partition for applications; add it to a virtual \
                     fabric in opafm.xml",
                    self.name
                ))
            })
    }

    fn text(&self, file: &str) -> Result<String, OpenError> {
        let path = format!("{}/{file}", self.folder);
        match fs::read_to_string(&path) {
            Ok(text) => Ok(text.trim().into()),
            Err(error) => Err(OpenError::os(&format!("reading {path}"), error)),
        }
    }

    fn number<T: TryFrom<u32>>(&self, file: &str) -> Result<T, OpenError> {
        let text = self.text(file)?;
        let number = match text.strip_prefix("0x") {
            Some(digits) => u32::from_str_radix(digits, 16),
            None => text.parse(),
        };
        let folder = &self.folder;
        (number.ok().and_then(|number| number.try_into().ok())).ok_or_else(|| {
            OpenError(format!(
                "{folder}/{file} holds {text}, which is out of range"
            ))
        })
    }
}
