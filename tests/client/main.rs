//! `client::agent`, against scripted servers.

#![cfg(feature = "client")]

mod heads;
mod setup;
mod site;
#[path = "../support/mod.rs"]
mod support;
mod uploads;

use std::io::{self, Read};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use hardstop::client::{self, Builder};
use hardstop::net::Resolver;
use hardstop::{Error, Token, with_timeout};
use site::{Call, Site, header, proxy_to};
use support::*;
use ureq::config::Config;
use ureq::tls::{Certificate, TlsConfig};
use ureq::{Agent, Proxy, SendBody};

const UNTIL_CLOSE: &str = "HTTP/1.1 200 OK\r\n\r\n";

fn trusting(site: &Site) -> TlsConfig {
    let roots = (site.certificate.iter()).map(|pem| Certificate::from_pem(pem.as_bytes()).unwrap());
    TlsConfig::builder().root_certs(roots.into()).build()
}

fn config() -> Config {
    Config::builder().proxy(None).build()
}

fn agent_for(site: &Site) -> Agent {
    client::agent(
        Config::builder()
            .proxy(None)
            .tls_config(trusting(site))
            .build(),
    )
}

fn get(agent: &Agent, url: &str) -> Result<String, ureq::Error> {
    agent.get(url).call()?.body_mut().read_to_string()
}

/// Runs `test` against a plain server and a TLS server that follow `script`.
fn plain_and_tls(
    script: impl Fn(&mut Call) + Clone + Send + Sync + 'static,
    test: impl Fn(&Agent, &Site),
) {
    for site in [Site::new(script.clone()), Site::tls(script)] {
        test(&agent_for(&site), &site);
    }
}

#[track_caller]
fn times_out<T>(work: impl FnOnce() -> Result<T, ureq::Error>) {
    let result = ends_after(200 * MS, || with_timeout(200 * MS, work));
    assert_eq!(timeout(result).budget(), 200 * MS);
}

#[test]
fn a_silent_server_a_dribbled_head_and_a_dribbled_body_all_time_out() {
    for start in [None, Some("HTTP/1.1 200 OK\r\nX: "), Some(UNTIL_CLOSE)] {
        let script = move |call: &mut Call| match start {
            None => call.hang(),
            Some(start) => {
                call.send(start);
                call.dribble(20 * MS);
            }
        };
        plain_and_tls(script, |agent, site| {
            times_out(|| get(agent, &site.url("/")))
        });
    }
}

#[test]
fn an_unanswered_tls_hello_is_a_timeout() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}/", silent.local_addr().unwrap());
    times_out(|| get(&client::agent(config()), &url));
}

#[test]
fn a_hanging_lookup_times_out() {
    let gate = Gate::default();
    let stuck = gate.clone();
    let resolver = Resolver::new(move |_| {
        stuck.pass();
        Ok(vec![])
    });
    let agent = Builder::new(config()).resolver(resolver).build();
    times_out(|| get(&agent, "http://stuck.test/"));
    gate.open();
}

#[test]
fn an_upload_that_is_not_read_times_out() {
    let gate = Gate::default();
    let stuck = gate.clone();
    plain_and_tls(
        move |_| stuck.pass(),
        |agent, site| {
            let endless = SendBody::from_owned_reader(io::repeat(b'x'));
            times_out(|| agent.post(site.url("/")).send(endless));
        },
    );
    gate.open();
}

#[test]
fn one_deadline_covers_every_redirect() {
    let site = Site::new(|call| {
        thread::sleep(50 * MS);
        call.redirect("/");
    });
    times_out(|| get(&agent_for(&site), &site.url("/")));
}

#[test]
fn another_thread_can_cancel_a_request() {
    plain_and_tls(Call::hang, |agent, site| {
        let token = Token::root();
        thread::scope(|threads| {
            let request = threads.spawn(|| token.run(|| get(agent, &site.url("/"))));
            eventually(|| site.heads().len() == 1);
            token.cancel_with("enough");
            assert_eq!(cancelled(request.join().unwrap()).unwrap(), "enough");
        });
    });
}

#[test]
fn a_body_read_later_on_another_thread_is_bound_by_the_scope_that_sent_it() {
    let script = |call: &mut Call| {
        call.send(UNTIL_CLOSE);
        call.hang();
    };
    plain_and_tls(script, |agent, site| {
        let clock = hardstop::testing::Clock::new();
        let response = clock.run(|| with_timeout(HOUR, || agent.get(site.url("/")).call()));
        let mut body = response.unwrap().into_body().into_reader();
        let reader = thread::spawn(move || body.read_to_end(&mut Vec::new()));
        clock.advance(HOUR);
        let error = reader.join().unwrap().unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
        assert_eq!(timeout(Err::<(), _>(error)).budget(), HOUR);
    });
}

#[test]
fn a_reused_connection_needs_no_lookup_and_forgets_the_earlier_scope() {
    let site = Site::new(|call| call.ok("hello"));
    let lookups = Arc::new(AtomicUsize::new(0));
    let count = lookups.clone();
    let resolver = Resolver::new(move |_| {
        count.fetch_add(1, SeqCst);
        Ok(vec![Ipv4Addr::LOCALHOST.into()])
    });
    let agent = Builder::new(config()).resolver(resolver).build();
    let url = format!("http://site.test:{}/", site.address.port());
    for _ in 0..3 {
        let token = Token::root();
        assert_eq!(token.run(|| get(&agent, &url)).unwrap(), "hello");
        token.cancel();
    }
    assert_eq!((site.connections(), lookups.load(SeqCst)), (1, 1));
}

#[test]
fn a_late_reply_is_never_given_to_the_next_request() {
    let gate = Gate::default();
    let late = gate.clone();
    let site = Site::new(move |call| {
        if call.path() == "/a" {
            late.pass();
        }
        call.echo_path();
    });
    let agent = agent_for(&site);
    times_out(|| get(&agent, &site.url("/a")));
    gate.open();
    assert_eq!(get(&agent, &site.url("/b")).unwrap(), "/b");
}

#[test]
fn a_get_survives_the_server_closing_an_idle_connection() {
    let scripts: [fn(&mut Call); 3] = [
        |call| {
            call.ok("hello");
            call.close();
        },
        |call| {
            if call.earlier == 0 {
                call.ok("hello")
            } else {
                call.close()
            }
        },
        |call| {
            if call.earlier == 0 {
                call.ok("hello")
            } else {
                call.reset()
            }
        },
    ];
    for script in scripts {
        plain_and_tls(script, |agent, site| {
            for _ in 0..20 {
                assert_eq!(get(agent, &site.url("/")).unwrap(), "hello");
            }
        });
    }
}

#[test]
fn a_post_is_never_sent_twice_and_a_get_at_most_twice() {
    let site = Site::new(|call| {
        if call.path() == "/" {
            call.ok("")
        } else {
            call.close()
        }
    });
    let agent = agent_for(&site);
    get(&agent, &site.url("/")).unwrap();
    agent.post(site.url("/post")).send_empty().unwrap_err();
    get(&agent, &site.url("/")).unwrap();
    get(&agent, &site.url("/get")).unwrap_err();
    assert_eq!(site.paths(), ["/", "/post", "/", "/get", "/get"]);
}

#[test]
fn a_connection_that_got_stray_bytes_while_idle_is_not_reused() {
    let (idle, strayed) = (Gate::default(), Gate::default());
    let gates = (idle.clone(), strayed.clone());
    let site = Site::new(move |call| {
        call.echo_path();
        if call.path() == "/first" {
            gates.0.pass();
            call.reply(408, "", "stray");
            gates.1.pass();
        }
    });
    let agent = agent_for(&site);
    get(&agent, &site.url("/first")).unwrap();
    strayed.open();
    idle.open();
    eventually(|| strayed.arrivals() == 1);
    thread::sleep(10 * MS);
    assert_eq!(get(&agent, &site.url("/second")).unwrap(), "/second");
}

#[test]
fn a_reset_does_not_pass_for_the_end_of_a_body() {
    if !close_can_reset() {
        return;
    }
    let gate = Gate::default();
    let head_was_read = gate.clone();
    let site = Site::new(move |call| {
        call.send(format!("{UNTIL_CLOSE}half"));
        head_was_read.pass();
        call.reset();
    });
    let mut response = agent_for(&site).get(site.url("/")).call().unwrap();
    gate.open();
    let error = response.body_mut().read_to_string().unwrap_err();
    assert_eq!(error.into_io().kind(), io::ErrorKind::ConnectionReset);
}

#[test]
fn without_a_close_notice_only_a_body_of_the_stated_length_succeeds() {
    let site = Site::tls(|call| {
        call.send(match call.path() {
            "/whole" => "HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nbody",
            "/short" => "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nbody",
            _ => "HTTP/1.1 200 OK\r\n\r\nbody",
        });
        call.close();
    });
    let agent = agent_for(&site);
    assert_eq!(get(&agent, &site.url("/whole")).unwrap(), "body");
    for path in ["/short", "/unstated"] {
        let error = get(&agent, &site.url(path)).unwrap_err();
        assert_eq!(error.into_io().kind(), io::ErrorKind::UnexpectedEof);
    }
}

#[test]
fn the_default_config_does_tls_and_refuses_an_unknown_issuer() {
    let site = Site::tls(|call| call.ok("hello"));
    let error = get(&client::agent(config()), &site.url("/")).unwrap_err();
    assert!(error.to_string().contains("certificate"), "{error}");
    assert!(site.heads().is_empty());
}

#[test]
fn a_folded_header_and_a_space_before_a_colon_are_read() {
    let script = |call: &mut Call| call.reply(200, "Spaced : a\r\nFolded: b\r\n c\r\n", "hello");
    plain_and_tls(script, |agent, site| {
        let mut response = agent.get(site.url("/")).call().unwrap();
        assert_eq!(response.headers()["spaced"], "a");
        assert_eq!(response.headers()["folded"], "b   c");
        assert_eq!(response.body_mut().read_to_string().unwrap(), "hello");
    });
}

#[test]
fn a_request_through_a_connect_proxy_succeeds_or_times_out() {
    let site = Site::tls(|call| {
        if call.path() == "/" {
            call.ok("hello")
        } else {
            call.hang()
        }
    });
    let through = |proxy: &Site| {
        let proxy = Proxy::new(&proxy.url("")).unwrap();
        client::agent(
            Config::builder()
                .proxy(Some(proxy))
                .tls_config(trusting(&site))
                .build(),
        )
    };
    let proxy = proxy_to(site.address);
    let agent = through(&proxy);
    assert_eq!(get(&agent, &site.url("/")).unwrap(), "hello");
    times_out(|| get(&agent, &site.url("/hang")));
    assert_eq!(proxy.paths(), [site.address.to_string()]);

    let silent = Site::new(Call::hang);
    times_out(|| get(&through(&silent), &site.url("/")));
}

#[test]
fn a_socks_proxy_is_refused_and_not_bypassed() {
    let site = Site::new(|call| call.ok("hello"));
    let proxy = Proxy::new(&format!("socks5://{}", site.address)).unwrap();
    let agent = client::agent(Config::builder().proxy(Some(proxy)).build());
    let error = get(&agent, &site.url("/")).unwrap_err();
    assert!(error.to_string().contains("SOCKS"), "{error}");
    assert_eq!(site.connections(), 0);
}

#[test]
fn the_timeouts_of_the_config_still_apply() {
    plain_and_tls(Call::hang, |agent, site| {
        let request = |limit| {
            agent
                .get(site.url("/"))
                .config()
                .timeout_global(Some(limit))
        };
        let error = ends_after(100 * MS, || request(100 * MS).build().call()).unwrap_err();
        assert!(matches!(error, ureq::Error::Timeout(ureq::Timeout::Global)));
        times_out(|| request(HOUR).build().call());
    });
}

#[test]
fn an_upload_goes_on_when_no_100_continue_comes() {
    let script = |call: &mut Call| {
        let body = call.read(5).unwrap();
        call.ok(body);
    };
    plain_and_tls(script, |agent, site| {
        let request = agent.post(site.url("/")).header("expect", "100-continue");
        let request = request.config().timeout_await_100(Some(20 * MS)).build();
        let mut response = with_timeout(HOUR, || request.send("hello")).unwrap();
        assert_eq!(response.body_mut().read_to_string().unwrap(), "hello");
    });
}

#[test]
fn an_idle_timeout_says_that_it_was_idle() {
    let site = Site::new(Call::hang);
    let agent = Builder::new(config()).idle_timeout(50 * MS).build();
    assert!(timeout(ends_after(50 * MS, || get(&agent, &site.url("/")))).is_idle());
}

#[test]
fn shutting_the_agent_down_ends_its_requests() {
    let site = Site::new(Call::hang);
    let agent = agent_for(&site);
    thread::scope(|threads| {
        let request = threads.spawn(|| get(&agent, &site.url("/")));
        eventually(|| site.heads().len() == 1);
        agent.clone().shutdown();
        assert!(matches!(
            cause(request.join().unwrap()),
            Error::Cancelled(_)
        ));
    });
}

#[test]
fn the_budget_is_sent_only_on_request() {
    let site = Site::new(|call| {
        let budget = header(&call.head, "grpc-timeout")
            .unwrap_or("none")
            .to_owned();
        call.ok(budget);
    });
    let config = Config::builder()
        .proxy(None)
        .middleware(client::send_grpc_timeout);
    let (telling, url) = (client::agent(config.build()), site.url("/"));
    let sent =
        |agent| hardstop::testing::Clock::new().run(|| with_timeout(SECOND, || get(agent, &url)));
    assert_eq!(sent(&telling).unwrap(), "1000000u");
    assert_eq!(sent(&agent_for(&site)).unwrap(), "none");
    assert_eq!(get(&telling, &url).unwrap(), "none");
}

#[test]
#[cfg(target_os = "linux")]
fn requests_start_no_thread_and_a_dropped_agent_closes_its_connections() {
    in_own_process(|| {
        let site = Site::new(|call| call.ok("hello"));
        with_timeout(HOUR, || get(&agent_for(&site), &site.url("/"))).unwrap();
        let open = descriptors();
        for _ in 0..20 {
            with_timeout(HOUR, || get(&agent_for(&site), &site.url("/"))).unwrap();
        }
        eventually(|| descriptors() <= open);
        let ours = thread_names()
            .into_iter()
            .filter(|it| it.starts_with("hardstop"));
        assert_eq!(ours.count(), 1, "the watchdog alone");
    });
}

#[test]
fn a_stray_reply_right_behind_a_response_is_not_given_to_the_next_request() {
    let reply = |body: &str| format!("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n{body}");
    let site = Site::new(move |call| call.send(reply("right") + &reply("stray")));
    // The first reply fills the buffer, so the second stays in the socket.
    let config = Config::builder()
        .proxy(None)
        .input_buffer_size(reply("right").len());
    let (agent, url) = (client::agent(config.build()), site.url("/"));
    for _ in 0..200 {
        assert_eq!(get(&agent, &url).unwrap(), "right");
    }
}

#[test]
fn a_reset_body_fails_again_if_it_is_read_again() {
    if !close_can_reset() {
        return;
    }
    let site = Site::new(|call| {
        call.send(format!("{UNTIL_CLOSE}half"));
        call.reset();
    });
    let body = agent_for(&site)
        .get(site.url("/"))
        .call()
        .unwrap()
        .into_body();
    let mut reader = body.into_reader();
    for _ in 0..3 {
        reader.read_to_end(&mut Vec::new()).unwrap_err();
    }
}

#[test]
fn a_stop_at_any_moment_of_a_new_connection_is_reported_as_that_stop() {
    let site = Site::tls(Call::hang);
    let proxy = proxy_to(site.address);
    for proxy in [None, Some(Proxy::new(&proxy.url("")).unwrap())] {
        let config = Config::builder().proxy(proxy).tls_config(trusting(&site));
        let agent = client::agent(config.build());
        for step in 0..200 {
            timeout(with_timeout(step * MS / 50, || get(&agent, &site.url("/"))));
        }
    }
}
