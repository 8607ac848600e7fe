//! Child processes, beside std's.

use std::io::{self, BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use hardstop::process::{self, Runner};
use hardstop::{Token, with_timeout};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::measure::{FAR, median, micros, nanos_per};
use crate::report::{Group, Target, compare, metric};

pub(crate) const GROUPS: &[Group] = &[
    ("process-output", output),
    ("process-lines", lines),
    ("process-crowd", death_in_a_crowd),
];

fn command(line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

fn output() {
    let shapes = [
        ("`true`", "true", 20, Target::Within(1.1)),
        (
            "32 MB",
            "head -c32000000 /dev/zero",
            1,
            Target::Within(1.0 / 0.95),
        ),
        (
            "32 MB in large writes",
            "dd if=/dev/zero bs=128000 count=250 status=none",
            1,
            Target::Within(1.0 / 0.95),
        ),
    ];
    for (name, line, calls, target) in shapes {
        let ours = || with_timeout(FAR, || process::output(&mut command(line))).unwrap();
        let std = || command(line).output().unwrap();
        compare(
            metric(&format!("`process::output` of {name}"), "µs", target),
            "std, `Command::output`",
            61,
            || nanos_per(calls, || assert!(ours().status.success())) / 1e3,
            || nanos_per(calls, || assert!(std().status.success())) / 1e3,
        );
    }
}

fn lines() {
    fn count_lines(stdout: impl Read) -> usize {
        BufReader::new(stdout).lines().map(Result::unwrap).count()
    }
    for (name, lines, calls) in [("one line", 1, 20), ("1,000,000 lines", 1_000_000, 1)] {
        let seq = || command(&format!("seq {lines}"));
        let ours = || {
            let mut child = Runner::new().spawn(seq().stdout(Stdio::piped())).unwrap();
            assert_eq!(count_lines(child.stdout.take().unwrap()), lines);
            child.wait().unwrap();
        };
        let std = || {
            let mut child = seq().stdout(Stdio::piped()).spawn().unwrap();
            assert_eq!(count_lines(child.stdout.take().unwrap()), lines);
            child.wait().unwrap();
        };
        compare(
            metric(
                &format!("Spawn a `Child`, and read {name}"),
                "µs",
                Target::None,
            ),
            "std, `Command::spawn`",
            31,
            || nanos_per(calls, || with_timeout(FAR, ours)) / 1e3,
            || nanos_per(calls, std) / 1e3,
        );
    }
}

/// The time from a cancel until the child has died.
fn time_to_death() -> f64 {
    let ((reader, writer), token) = (io::pipe().unwrap(), Token::root());
    let mut child = Command::new("sh");
    child
        .args(["-c", "echo $$ >&2; exec sleep 60"])
        .stderr(writer);
    thread::scope(|threads| {
        threads.spawn(|| token.run(|| process::output(&mut child)).unwrap_err());
        let pid = BufReader::new(reader).lines().next().unwrap().unwrap();
        let pid = Pid::from_raw(pid.parse().unwrap()).unwrap();
        let exit = pidfd_open(pid, PidfdFlags::empty()).unwrap();
        // The search for a very young child's tree does not read the whole table of processes.
        thread::sleep(Duration::from_millis(150));
        let start = Instant::now();
        token.cancel();
        poll(&mut [PollFd::new(&exit, PollFlags::IN)], None).unwrap();
        micros(start.elapsed())
    })
}

fn death_in_a_crowd() {
    let typical = || median((0..7).map(|_| time_to_death()).collect());
    let in_a_crowd = || {
        let start = |_| command("sleep 60").spawn().unwrap();
        let crowd: Vec<_> = (0..2000).map(start).collect();
        let time = typical();
        for mut process in crowd {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
        time
    };
    compare(
        metric(
            "From a cancel to the child's death, among 2,000 other processes",
            "µs",
            Target::Within(1.25),
        ),
        "the same on a quiet machine",
        3,
        in_a_crowd,
        typical,
    );
}
