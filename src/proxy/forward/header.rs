//! The PROXY protocol header, which tells a backend who the client is.

use std::net::{IpAddr, SocketAddr};

use crate::model::ProxyProtocol;

const V2_SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const V2_PROXY_COMMAND: u8 = 0x21;

/// Both addresses come from one packet, so they are of one family.
pub fn encode(version: ProxyProtocol, client: SocketAddr, dialed: SocketAddr) -> Vec<u8> {
    match version {
        ProxyProtocol::V1 => {
            let family = if client.is_ipv4() { "TCP4" } else { "TCP6" };
            format!("PROXY {family} {} {} {} {}\r\n", client.ip(), dialed.ip(), client.port(), dialed.port())
                .into_bytes()
        }
        ProxyProtocol::V2 => {
            let octets = |address: SocketAddr| match address.ip() {
                IpAddr::V4(v4) => v4.octets().to_vec(),
                IpAddr::V6(v6) => v6.octets().to_vec(),
            };
            let (family, length) = if client.is_ipv4() { (0x11, 12) } else { (0x21, 36) };
            let ports = [client.port().to_be_bytes(), dialed.port().to_be_bytes()].concat();
            [V2_SIGNATURE, &[V2_PROXY_COMMAND, family, 0, length], &octets(client), &octets(dialed), &ports].concat()
        }
    }
}
