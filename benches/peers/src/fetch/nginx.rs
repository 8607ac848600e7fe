//! A throwaway nginx on loopback.

use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::process::{self, Child, Command};
use std::time::Duration;
use std::{env, fs, thread};

use rustix::process::{Resource, getrlimit, setrlimit};

/// The files that it serves, by name and size.
pub(super) const SMALL: (&str, usize) = ("small", 1024);
pub(super) const LARGE: (&str, usize) = ("large", 10 << 20);

pub(super) struct Nginx {
    child: Child,
    folder: PathBuf,
    ports: [u16; 2],
    pub(super) certificate: String,
}

fn address(host: u32) -> Ipv4Addr {
    (u32::from(Ipv4Addr::LOCALHOST) + host).into()
}

impl Nginx {
    /// Serves HTTP on this many loopback addresses, and TLS on the first.
    pub(super) fn start(hosts: u32) -> Nginx {
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        setrlimit(Resource::Nofile, files).unwrap();
        let free = [(); 2].map(|()| TcpListener::bind((address(0), 0)).unwrap());
        let ports @ [plain, secure] = free.map(|it| it.local_addr().unwrap().port());
        let listen = |host| format!("listen {}:{plain};", address(host));
        let listens: String = (0..hosts).map(listen).collect();
        let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path temp;"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; events {{ worker_connections 8192; }}
            http {{
                {temp_paths} access_log off; log_not_found off; keepalive_requests 100000000;
                server {{
                    {listens} listen 127.0.0.1:{secure} ssl; root .;
                    ssl_protocols TLSv1.3; ssl_certificate site.pem; ssl_certificate_key site.key;
                }}
            }}"
        );
        let identity = rcgen::generate_simple_self_signed([address(0).to_string()]).unwrap();
        let (certificate, key) = (identity.cert.pem(), identity.signing_key.serialize_pem());
        let folder = env::temp_dir().join(format!("hardstop-peers-{}", process::id()));
        fs::create_dir(&folder).unwrap();
        for (name, text) in [
            ("nginx.conf", &config),
            ("site.pem", &certificate),
            ("site.key", &key),
            (SMALL.0, &"x".repeat(SMALL.1)),
            (LARGE.0, &"x".repeat(LARGE.1)),
        ] {
            fs::write(folder.join(name), text).unwrap();
        }
        let mut command = Command::new("nginx");
        command
            .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
            .arg(&folder);
        let child = command.spawn().expect("nginx must be on PATH");
        let mut nginx = Nginx {
            child,
            folder,
            ports,
            certificate,
        };
        // It writes this once it is listening.
        while !nginx.folder.join("nginx.pid").exists() {
            assert_eq!(nginx.child.try_wait().unwrap(), None, "nginx did not start");
            thread::sleep(Duration::from_millis(10));
        }
        nginx
    }

    pub(super) fn url(&self, host: u32, file: &str) -> String {
        format!("http://{}:{}/{file}", address(host), self.ports[0])
    }

    pub(super) fn tls_url(&self, file: &str) -> String {
        format!("https://{}:{}/{file}", address(0), self.ports[1])
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        let _ = fs::remove_dir_all(&self.folder);
    }
}
