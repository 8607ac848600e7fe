//! Servers that answer before they have read the whole request.

use std::{io, thread};

use hardstop::{client, with_timeout};
use ureq::config::Config;
use ureq::{Agent, SendBody};

use crate::site::{Call, Site};
use crate::support::*;
use crate::{get, plain_and_tls, trusting};

/// Far more than the kernel buffers.
const LARGE: usize = 32 << 20;

fn upload(agent: &Agent, site: &Site) -> Result<(u16, String), ureq::Error> {
    let request = agent.post(site.url("/upload")).config();
    let request = request.http_status_as_error(false).build();
    with_timeout(6 * PATIENCE, || {
        let mut response = request.send(&vec![b'x'; LARGE][..])?;
        let text = response.body_mut().read_to_string()?;
        Ok((response.status().as_u16(), text))
    })
}

/// Answers an upload with 413, and then does `next`.
fn refuse(next: impl Fn(&mut Call) + Clone) -> impl Fn(&mut Call) + Clone {
    move |call| {
        if call.path() != "/upload" {
            return call.ok("hello");
        }
        call.send("HTTP/1.1 100 Continue\r\n\r\n");
        call.reply(413, "", "too large");
        next(call);
    }
}

#[test]
fn a_refusal_is_the_response_when_the_server_stops_reading() {
    let gate = Gate::default();
    let stuck = gate.clone();
    plain_and_tls(refuse(move |_| stuck.pass()), |agent, site| {
        assert_eq!(upload(agent, site).unwrap(), (413, "too large".into()));
        assert_eq!(get(agent, &site.url("/")).unwrap(), "hello");
        assert_eq!(site.connections(), 2);
    });
    gate.open();
}

#[test]
#[cfg_attr(windows, ignore = "a reset discards what Windows has received")]
fn a_refusal_is_the_response_when_the_server_closes() {
    plain_and_tls(refuse(Call::close), |agent, site| {
        assert_eq!(upload(agent, site).unwrap(), (413, "too large".into()));
    });
}

#[test]
fn a_refusal_ends_an_endless_upload() {
    let gate = Gate::default();
    let stuck = gate.clone();
    let site = Site::new(refuse(move |_| stuck.pass()));
    let config = Config::builder().proxy(None).tls_config(trusting(&site));
    let endless = SendBody::from_owned_reader(io::repeat(b'x'));
    let result = client::agent(config.build())
        .post(site.url("/upload"))
        .send(endless);
    assert!(
        matches!(result, Err(ureq::Error::StatusCode(413))),
        "{result:?}"
    );
    gate.open();
}

#[test]
fn a_close_without_an_answer_is_an_error() {
    plain_and_tls(Call::close, |agent, site| {
        let error = upload(agent, site).unwrap_err();
        assert!(hardstop::Error::find(&error).is_none(), "{error}");
    });
}

/// Over TLS, the session tickets arrive in the midst of the upload too.
#[test]
fn an_early_success_does_not_cut_the_upload_short() {
    let script = |call: &mut Call| {
        call.send("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n");
        thread::sleep(100 * MS);
        let body = call.read(LARGE).unwrap();
        call.send(if body == vec![b'x'; LARGE] {
            "whole"
        } else {
            "wrong"
        });
    };
    plain_and_tls(script, |agent, site| {
        assert_eq!(upload(agent, site).unwrap(), (200, "whole".into()));
    });
}

#[test]
fn a_refusal_that_came_with_the_100_continue_is_the_response() {
    let gate = Gate::default();
    let stuck = gate.clone();
    let site = Site::new(move |call| {
        call.send("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 413 X\r\nContent-Length: 0\r\n\r\n");
        stuck.pass();
    });
    let request = crate::agent_for(&site)
        .post(site.url("/"))
        .header("expect", "100-continue");
    let result = with_timeout(PATIENCE, || request.send(&vec![b'x'; LARGE][..]));
    assert!(
        matches!(result, Err(ureq::Error::StatusCode(413))),
        "{result:?}"
    );
    gate.open();
}
