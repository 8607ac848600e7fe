//! How much of what was written to a socket is still on its way. Each count is 0 where it is not
//! known.

use socket2::Socket;

pub(crate) use os::{unread_by_peer, unsent};

/// A number that changes when the system moves bytes of this connection, in either direction.
pub(crate) fn traffic(socket: &Socket) -> u64 {
    #[cfg(target_os = "linux")]
    if let Some(total) = os::acknowledged_and_received(socket) {
        return total;
    }
    let unread = rustix::io::ioctl_fionread(socket).unwrap_or(0);
    unread << 32 | u64::from(unsent(socket))
}

#[cfg(target_os = "linux")]
mod os {
    use std::net::{IpAddr, SocketAddr};
    use std::os::fd::AsRawFd;

    use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
    use rustix::net::{netlink, recv, send, socket_with};
    use socket2::Socket;

    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const TCP_LISTEN: u8 = 10;
    /// The sizes of `nlmsghdr`, and of that with an `inet_diag_req_v2`.
    const HEADER: usize = 16;
    const REQUEST: u32 = 72;
    /// Where a reply has `nlmsg_type`, `idiag_state` and `idiag_rqueue`.
    const TYPE_AT: usize = 4;
    const STATE_AT: usize = HEADER + 1;
    const UNREAD_AT: usize = HEADER + 56;

    /// The bytes that the peer's system has not yet taken.
    pub(crate) fn unsent(socket: &Socket) -> u32 {
        let mut bytes: libc::c_int = 0;
        // SAFETY: the descriptor is open, and on a socket this request (`SIOCOUTQ`) writes one int.
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        bytes.cast_unsigned()
    }

    /// The totals of a TCP connection, whichever descriptor the bytes went through.
    pub(super) fn acknowledged_and_received(socket: &Socket) -> Option<u64> {
        /// Where `struct tcp_info` has `tcpi_bytes_acked` and `tcpi_bytes_received`, in 8-byte words.
        const ACKNOWLEDGED_AT: usize = 15;
        const RECEIVED_AT: usize = 16;

        let mut info = [0_u64; RECEIVED_AT + 1];
        let mut size = size_of_val(&info) as libc::socklen_t;
        let (fd, value) = (socket.as_raw_fd(), info.as_mut_ptr().cast());
        // SAFETY: the descriptor is open, and the kernel writes at most `size` bytes to `info`.
        unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, value, &raw mut size) };
        // It stays 0 on other sockets, and under gVisor, which keeps no totals.
        Some(info[ACKNOWLEDGED_AT].wrapping_add(info[RECEIVED_AT])).filter(|&total| total != 0)
    }

    /// The bytes that a TCP peer on loopback has been given but has not read.
    ///
    /// TCP tells of a read only once a segment and a sixteenth of the buffer are free, and on loopback
    /// that is hundreds of kilobytes. There the other end is this kernel's too, and sock_diag(7) says.
    pub(crate) fn unread_by_peer(socket: &Socket) -> u32 {
        query_peer(socket).unwrap_or(0)
    }

    fn query_peer(socket: &Socket) -> Option<u32> {
        let peer = socket.peer_addr().ok()?.as_socket();
        let peer = peer.filter(|peer| peer.ip().to_canonical().is_loopback())?;
        let request = request(peer, socket.local_addr().ok()?.as_socket()?);
        let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
        let kernel = socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol).ok()?;
        send(&kernel, &request, SendFlags::DONTWAIT).ok()?;
        let mut reply = [0; UNREAD_AT + 4];
        let (length, _) = recv(&kernel, &mut reply, RecvFlags::DONTWAIT).ok()?;
        // If that end has gone, the answer is an error, or is about the listener that accepted it.
        let is_about_peer = length == reply.len()
            && reply[TYPE_AT..].starts_with(&SOCK_DIAG_BY_FAMILY.to_ne_bytes())
            && reply[STATE_AT] != TCP_LISTEN;
        is_about_peer.then_some(u32::from_ne_bytes(*reply.last_chunk()?))
    }

    /// Asks about the one socket that is bound to `source` and connected to `destination`.
    fn request(source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
        let words = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let family = match source {
            SocketAddr::V4(_) => libc::AF_INET,
            SocketAddr::V6(_) => libc::AF_INET6,
        };
        let (sequence_and_port, any_state) = ([0; 8], [0xff; 4]);
        let (any_interface, no_cookie) = ([0; 4], [0xff; 8]);
        [
            &REQUEST.to_ne_bytes()[..],
            &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
            &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
            &sequence_and_port,
            &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
            &any_state,
            &source.port().to_be_bytes(),
            &destination.port().to_be_bytes(),
            &words(source),
            &words(destination),
            &any_interface,
            &no_cookie,
        ]
        .concat()
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    use socket2::Socket;

    #[cfg(target_vendor = "apple")]
    pub(crate) fn unsent(socket: &Socket) -> u32 {
        use std::os::fd::AsRawFd;

        let mut bytes: libc::c_int = 0;
        let mut size = size_of_val(&bytes) as libc::socklen_t;
        let (fd, value) = (socket.as_raw_fd(), (&raw mut bytes).cast());
        // SAFETY: the descriptor is open, and the kernel writes at most `size` bytes to `bytes`.
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_NWRITE, value, &raw mut size) };
        bytes.cast_unsigned()
    }

    #[cfg(not(target_vendor = "apple"))]
    pub(crate) fn unsent(_: &Socket) -> u32 {
        0
    }

    pub(crate) fn unread_by_peer(_: &Socket) -> u32 {
        0
    }
}
