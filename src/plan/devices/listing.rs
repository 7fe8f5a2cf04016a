//! The control server's answers about its devices.

use std::collections::HashMap;

use jiff::Timestamp;

use crate::model::Device;

/// The answer to a read of one device: the device, that it does not exist, or why there is no answer.
pub type DeviceAnswer = Result<Option<Device>, String>;

/// The list of devices at one time. A list may be incomplete, so a device that is not in it may still exist.
pub struct Listing {
    pub taken_at: Timestamp,
    devices: Vec<Device>,
    by_machine_key: HashMap<String, Vec<usize>>,
    by_name: HashMap<String, usize>,
}

impl Listing {
    pub fn new(devices: Vec<Device>, taken_at: Timestamp) -> Self {
        let mut by_machine_key = HashMap::<_, Vec<_>>::new();
        for (index, device) in devices.iter().enumerate() {
            by_machine_key.entry(device.machine_key.clone()).or_default().push(index);
        }
        let by_name = devices.iter().enumerate().map(|(index, device)| (device.name.clone(), index)).collect();
        Self { taken_at, devices, by_machine_key, by_name }
    }

    pub fn with_machine_key(&self, key: &str) -> impl DoubleEndedIterator<Item = &Device> + Clone {
        self.by_machine_key.get(key).into_iter().flatten().filter_map(|index| self.devices.get(*index))
    }

    pub fn named(&self, name: &str) -> Option<&Device> {
        self.devices.get(*self.by_name.get(name)?)
    }
}

/// What the credentials let the operator see.
#[derive(Clone, Copy)]
pub enum View<'a> {
    /// There is only an auth key.
    NoApi,
    /// The API has not answered yet.
    Pending,
    /// The list, and the recent answers about single devices, by id.
    Listed(&'a Listing, &'a HashMap<String, DeviceAnswer>),
}

#[derive(Debug, PartialEq)]
pub enum DeviceLookup<'a> {
    Found(&'a Device),
    /// The control server reported that no device has this id, or returned a device with another machine key.
    Gone(&'a str),
    /// The device is not in the list, and the control server must be asked for this id.
    NotRead(&'a str),
    /// The device is not in the list, and reading it gave no clear answer.
    Unconfirmed(String),
    /// There is no list.
    Unknown,
}

impl<'a> View<'a> {
    /// Finds the device that has a machine key. `id` is the device's expected id.
    pub fn find(self, machine_key: &str, id: Option<&'a str>) -> DeviceLookup<'a> {
        let Self::Listed(listing, answers) = self else { return DeviceLookup::Unknown };
        let mut listed = listing.with_machine_key(machine_key);
        if let Some(device) = listed.clone().find(|device| Some(&*device.id) == id).or_else(|| listed.next_back()) {
            return DeviceLookup::Found(device);
        }
        let Some(id) = id else {
            return DeviceLookup::Unconfirmed(
                "the control server does not list its device, whose id is unknown".to_owned(),
            );
        };
        match answers.get(id) {
            None => DeviceLookup::NotRead(id),
            Some(Ok(Some(device))) if device.machine_key == machine_key => DeviceLookup::Found(device),
            Some(Ok(Some(device))) if device.machine_key.is_empty() => {
                DeviceLookup::Unconfirmed(format!("the control server shows device {id} without its machine key"))
            }
            Some(Ok(_)) => DeviceLookup::Gone(id),
            Some(Err(error)) => {
                DeviceLookup::Unconfirmed(format!("device {id} is not listed, and reading it failed: {error}"))
            }
        }
    }
}
