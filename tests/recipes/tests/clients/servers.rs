//! Throwaway Redis and PostgreSQL servers on loopback.

use std::env;
use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::{DirBuilderExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, geteuid, kill_process};

use crate::support::*;

const NOBODY: u32 = 65534;

/// A folder that only its owner can enter, and that is removed on drop.
pub(crate) struct Folder(pub(crate) PathBuf);

impl Folder {
    pub(crate) fn new() -> Folder {
        let path = env::temp_dir().join(format!("hardstop-recipes-{}", fastrand::u64(..)));
        fs::DirBuilder::new().mode(0o700).create(&path).unwrap();
        Folder(path)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

pub(crate) struct Server {
    child: Child,
    /// The signal that ends it at once.
    quit: Signal,
    folder: Folder,
    pub(crate) url: String,
}

impl Server {
    pub(crate) fn redis() -> Server {
        let password = password();
        let command = |port: &str| {
            let mut command = Command::new("redis-server");
            command.args(["--bind", "127.0.0.1", "--port", port, "--save", ""]);
            command.args(["--requirepass", &password]);
            (command, format!("redis://:{password}@127.0.0.1:{port}"))
        };
        Server::start(Folder::new(), Signal::KILL, command)
    }

    pub(crate) fn postgres() -> Server {
        let (folder, password) = (Folder::new(), password());
        fs::write(folder.0.join("password"), &password).unwrap();
        if geteuid().is_root() {
            for path in [&folder.0, &folder.0.join("password")] {
                chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
            }
        }
        let mut initdb = postgres_program("initdb");
        initdb.args(["-D", "data", "-U", "recipes", "--pwfile", "password"]);
        initdb.args(["--auth", "password", "--no-locale", "--no-sync"]);
        let output = initdb.current_dir(&folder.0).output();
        let output = output.expect("PostgreSQL's server must be installed");
        assert!(output.status.success(), "{output:?}");
        let command = |port: &str| {
            let mut command = postgres_program("postgres");
            command.args(["-D", "data", "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]);
            command.args(["-c", "log_connections=on"]);
            let url = format!("postgresql://recipes:{password}@127.0.0.1:{port}/postgres");
            (command, url)
        };
        Server::start(folder, Signal::QUIT, command)
    }

    /// Neither server can pick a port by itself, and a free one may be taken before it binds.
    fn start(folder: Folder, quit: Signal, command: impl Fn(&str) -> (Command, String)) -> Server {
        for _ in 0..5 {
            let free = TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr());
            let (mut command, url) = command(&free.unwrap().port().to_string());
            let log = File::create(folder.0.join("log")).unwrap();
            command.stdout(log.try_clone().unwrap()).stderr(log);
            let child = command.stdin(Stdio::null()).current_dir(&folder.0).spawn();
            let mut child = child.expect("the server must be installed");
            let is_ready = || read_log(&folder).contains("eady to accept connections");
            eventually(|| is_ready() || child.try_wait().unwrap().is_some());
            if is_ready() {
                return Server {
                    child,
                    quit,
                    folder,
                    url,
                };
            }
        }
        panic!("the server did not start:\n{}", read_log(&folder));
    }

    pub(crate) fn log(&self) -> String {
        read_log(&self.folder)
    }

    /// Freezes the process that accepts connections.
    pub(crate) fn freeze(&self) -> Frozen {
        Frozen::new(self.child.id().cast_signed())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        kill_process(Pid::from_child(&self.child), self.quit).unwrap();
        self.child.wait().unwrap();
    }
}

/// A process that is stopped until this is dropped. Its sockets stay open, and say nothing.
pub(crate) struct Frozen(Pid);

impl Frozen {
    pub(crate) fn new(pid: i32) -> Frozen {
        let frozen = Frozen(Pid::from_raw(pid).unwrap());
        kill_process(frozen.0, Signal::STOP).unwrap();
        let stat = format!("/proc/{pid}/stat");
        eventually(|| fs::read_to_string(&stat).unwrap().contains(") T "));
        frozen
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::CONT);
    }
}

/// Any local user can reach the port.
fn password() -> String {
    format!("{:032x}", fastrand::u128(..))
}

fn read_log(folder: &Folder) -> String {
    fs::read_to_string(folder.0.join("log")).unwrap()
}

/// From the newest version that Debian has installed, or else from `PATH`.
fn postgres_program(name: &str) -> Command {
    let root = Path::new("/usr/lib/postgresql");
    let entries = fs::read_dir(root).into_iter().flatten().flatten();
    let versions = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    let path = |version: u32| root.join(format!("{version}/bin/{name}"));
    let newest = versions.filter(|&version| path(version).exists()).max();
    let mut command = Command::new(newest.map_or_else(|| name.into(), path));
    // PostgreSQL refuses to run as root.
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}
