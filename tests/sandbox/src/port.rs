//! Loopback ports that stay ours while a server is down.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;

/// Below the ephemeral range, so that no outgoing connection takes a port during a restart.
const CANDIDATES: Range<u16> = 10_000..32_000;

pub struct Port {
    pub number: u16,
    /// The UDP port of the same number is a lock that sandboxes in other processes respect.
    _claim: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        (0..1000)
            .find_map(|_| {
                let number = fastrand::u16(CANDIDATES);
                let _claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
                TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
                Some(Self { number, _claim })
            })
            .expect("no free port on 127.0.0.1")
    }
}
