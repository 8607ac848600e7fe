//! The recipes for lettre, libcurl and duct, and other clients with no recipe of their own.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use curl::easy::Easy;
use hardstop::interrupt;
use lettre::{SmtpTransport, address::Envelope};
use recipes::{download, output_of, send_mail};

use crate::servers::Folder;
use crate::unmodified::CLIENTS;
use crate::*;

#[test]
fn each_unmodified_client_is_cut_from_a_mute_peer() {
    thread::scope(|threads| {
        for (name, client) in CLIENTS {
            threads.spawn(move || {
                let (mute, token) = (TcpListener::bind("127.0.0.1:0").unwrap(), Token::root());
                let stop_and_call = || {
                    token.cancel();
                    client(&mute);
                };
                let error = ends_after(Duration::ZERO, || token.run(|| interrupt(stop_and_call)));
                let message = error.unwrap_err().to_string();
                assert!(message.contains("while waiting on"), "{name}: {message}");
            });
        }
    });
}

/// Takes one message, and gives its text.
fn serve_smtp(mut stream: &TcpStream) -> io::Result<String> {
    let (mut message, mut is_in_data) = (String::new(), false);
    stream.write_all(b"220 ready\r\n")?;
    for line in BufReader::new(stream).lines() {
        let line = line?;
        if is_in_data && line != "." {
            message += &line;
            continue;
        }
        is_in_data = line == "DATA";
        stream.write_all(if is_in_data {
            b"354 go\r\n"
        } else {
            b"250 ok\r\n"
        })?;
    }
    Ok(message)
}

#[test]
fn lettre_leaves_a_dripping_server_and_sends_the_next_message() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let mailer = SmtpTransport::builder_dangerous("127.0.0.1")
        .port(port)
        .build();
    let envelope = Envelope::new(None, vec!["to@example.org".parse().unwrap()]).unwrap();
    let drips = AtomicUsize::new(0);
    thread::scope(|threads| {
        let server = threads.spawn(|| {
            let (mut first, _) = listener.accept()?;
            while first.write_all(b"220-wait\r\n").is_ok() {
                drips.fetch_add(1, SeqCst);
                thread::sleep(2 * MS);
            }
            serve_smtp(&listener.accept()?.0)
        });
        cancel_when(
            || drips.load(SeqCst) > 20,
            || send_mail(&mailer, &envelope, b"first"),
        );
        with_timeout(PATIENCE, || send_mail(&mailer, &envelope, b"second")).unwrap();
        assert_eq!(server.join().unwrap().unwrap(), "second");
    });
}

/// Reads the head of a request, and gives its path.
fn requested_path(stream: &TcpStream) -> String {
    let lines = BufReader::new(stream).lines().map(Result::unwrap);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    head[0].split(' ').nth(1).unwrap().to_owned()
}

#[test]
fn libcurl_works_after_a_stop_and_repeats_only_a_request_on_a_reused_connection() {
    for (is_fresh, expected_repeats) in [(false, 1), (true, 0)] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let site = format!("http://{}", listener.local_addr().unwrap());
        let slow_requests = AtomicUsize::new(0);
        let serve = || {
            let mut streams = vec![listener.accept().unwrap().0];
            loop {
                let mut stream = streams.last().unwrap();
                let path = requested_path(stream);
                if path == "/slow" {
                    slow_requests.fetch_add(1, SeqCst);
                } else {
                    let reply = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi";
                    stream.write_all(reply).unwrap();
                }
                if path == "/last" {
                    return;
                } else if path == "/slow" || is_fresh {
                    streams.push(listener.accept().unwrap().0);
                }
            }
        };
        let mut easy = Easy::new();
        easy.noproxy("*").unwrap();
        easy.post_fields_copy(b"").unwrap();
        easy.fresh_connect(is_fresh).unwrap();
        let mut get = |path| download(&mut easy, &format!("{site}{path}"));
        thread::scope(|threads| {
            threads.spawn(serve);
            assert_eq!(get("/first").unwrap(), b"hi");
            cancel_when(|| slow_requests.load(SeqCst) > 0, || get("/slow"));
            eventually(|| slow_requests.load(SeqCst) > expected_repeats);
            assert_eq!(get("/last").unwrap(), b"hi");
        });
        assert_eq!(slow_requests.into_inner(), 1 + expected_repeats);
    }
}

#[test]
fn every_program_of_a_pipeline_is_killed_and_reaped() {
    let folder = Folder::new();
    let stage = |name: &str| {
        duct::cmd!(
            "sh",
            "-c",
            r#"echo $$ > "$0"; sleep 60"#,
            folder.0.join(name)
        )
    };
    let pid = |name| {
        fs::read_to_string(folder.0.join(name))
            .ok()?
            .trim()
            .parse::<u32>()
            .ok()
    };
    let pipeline = stage("first").pipe(stage("second"));
    let have_started = || pid("first").and(pid("second")).is_some();
    ends_after(Duration::ZERO, || {
        cancel_when(have_started, || output_of(&pipeline))
    });
    for name in ["first", "second"] {
        assert!(!fs::exists(format!("/proc/{}", pid(name).unwrap())).unwrap());
    }
    assert_eq!(output_of(&duct::cmd!("echo", "done")).unwrap(), "done");
}
