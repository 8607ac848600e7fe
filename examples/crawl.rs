//! Fetches the URLs in a file, one a line, and sums up the outcomes. Ctrl-C stops it cleanly.
//!
//! With no file, it crawls a built-in loopback site that has fast, slow and dead hosts.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, thread};

use encoding_rs_io::DecodeReaderBytesBuilder;
use hardstop::Token;
use hardstop::fetch::{Error, Fetcher, FetcherBuilder, Page};
use indicatif::{ProgressBar, ProgressStyle};

const USAGE: &str = "usage: crawl [--allow-private] [FILE]";

type AnyResult<T> = Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("crawl: {error}");
        ExitCode::FAILURE
    })
}

fn run() -> AnyResult<ExitCode> {
    let mut arguments: Vec<_> = env::args_os().skip(1).collect();
    let allow_private = arguments
        .extract_if(.., |it| it == "--allow-private")
        .count()
        > 0;
    let builder = Fetcher::builder().user_agent("hardstop-crawl/1.0");
    match &arguments[..] {
        [] => {
            let urls = demo_site()?;
            let builder = builder
                .allow_private_addresses(true)
                .timeout(Duration::from_secs(1))
                .host_delay(Duration::from_millis(100))
                .keep_partial(true);
            crawl(builder, Some(urls.len() as u64), urls.into_iter().map(Ok))
        }
        [help] if help == "--help" || help == "-h" => {
            println!("{USAGE}");
            Ok(ExitCode::SUCCESS)
        }
        [file] => {
            let path = Path::new(file);
            // Counting also finds an unreadable line before any fetch. A pipe can be read only once.
            let count = || read_list(path)?.try_fold(0, |count, url| url.map(|_| count + 1));
            let total = path.is_file().then(count).transpose()?;
            crawl(
                builder.allow_private_addresses(allow_private),
                total,
                read_list(path)?,
            )
        }
        _ => Err(USAGE.into()),
    }
}

/// The URLs in a file, read as they are needed. Blank lines and `#` comments are skipped.
fn read_list(path: &Path) -> AnyResult<impl Iterator<Item = AnyResult<String>>> {
    let file = File::open(path).map_err(|error| format!("{}: {error}", path.display()))?;
    let text = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(file);
    let lines = BufReader::new(text).lines().zip(1..);
    Ok(lines.flat_map(|(line, number): (_, u64)| match line {
        Ok(line) => (line.split('\r').map(str::trim))
            .filter(|url| !url.is_empty() && !url.starts_with('#'))
            .map(|url| Ok(url.to_owned()))
            .collect(),
        Err(error) => vec![Err(
            format!("{}, line {number}: {error}", path.display()).into()
        )],
    }))
}

fn crawl(
    builder: FetcherBuilder,
    total: Option<u64>,
    urls: impl Iterator<Item = AnyResult<String>>,
) -> AnyResult<ExitCode> {
    let (fetcher, token) = (builder.build()?, Token::root());
    let on_interrupt = token.clone();
    ctrlc::set_handler(move || on_interrupt.cancel_with("interrupted"))?;
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.set_style(ProgressStyle::with_template(
        "{wide_bar} {pos}/{len} {elapsed}",
    )?);
    bar.enable_steady_tick(Duration::from_millis(200));

    let mut unreadable = None;
    let urls = urls.map_while(|url| url.map_err(|error| unreadable = Some(error)).ok());
    let (mut out, mut outcomes) = (io::stdout(), BTreeMap::new());
    let each = |url: String, result: Result<Page, Error>| {
        let outcome = outcome(&result);
        let line = match &result {
            Ok(page) => format!("{}, {} bytes", page.url, page.body.len()),
            Err(error @ Error::Stopped(_)) => format!("{}, {error}", url.escape_debug()),
            Err(error) => error.to_string(),
        };
        if bar.suspend(|| writeln!(out, "{outcome}: {line}")).is_err() {
            token.cancel_with("the output was closed");
        }
        *outcomes.entry(outcome).or_insert(0) += 1;
        bar.inc(1);
    };
    let ending = token.run(|| fetcher.fetch_all(urls, each));
    bar.finish_and_clear();

    writeln!(out, "\nSummary")?;
    for (outcome, count) in outcomes {
        writeln!(out, "{count:>8}  {outcome}")?;
    }
    writeln!(out, "{:>8}  bytes in all", fetcher.stats().bytes)?;
    if let Err(stop) = ending {
        eprintln!("crawl: {stop}");
        return Ok(ExitCode::from(130));
    }
    unreadable.map_or(Ok(ExitCode::SUCCESS), Err)
}

fn outcome(result: &Result<Page, Error>) -> String {
    let name = match result {
        Ok(page) if page.trimmed.is_some() => "partial",
        Ok(page) => return page.status.to_string(),
        Err(Error::Stopped(hardstop::Error::Timeout(_))) => "timeout",
        Err(Error::Stopped(hardstop::Error::Cancelled(_))) => "cancelled",
        Err(Error::Disallowed { .. }) => "disallowed",
        Err(Error::RobotsUnreachable { .. }) => "unreachable",
        Err(Error::PrivateAddress { .. }) => "private (see --allow-private)",
        Err(Error::BadUrl { .. }) => "invalid",
        Err(_) => "failed",
    };
    name.to_owned()
}

#[derive(Clone, Copy)]
enum Host {
    Fast,
    Slow,
    Dead,
}

/// Starts a few hosts, and gives their URLs.
fn demo_site() -> io::Result<Vec<String>> {
    let mut urls = Vec::new();
    for (host, pages) in [
        (Host::Dead, 3),
        (Host::Slow, 2),
        (Host::Fast, 8),
        (Host::Fast, 8),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let address = listener.local_addr()?;
        urls.extend((1..=pages).map(|page| format!("http://{address}/page/{page}")));
        urls.push(format!("http://{address}/private"));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                thread::spawn(move || answer(host, &stream));
            }
        });
    }
    Ok(urls)
}

fn answer(host: Host, mut stream: &TcpStream) -> io::Result<()> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let request: String = lines.take_while(|line| !line.is_empty()).collect();
    let head = "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n";
    match host {
        Host::Dead => io::copy(&mut stream, &mut io::sink()).map(drop),
        _ if request.starts_with("GET /robots.txt") => {
            write!(stream, "{head}User-agent: *\nDisallow: /private\n")
        }
        Host::Fast => write!(stream, "{head}<h1>Hello</h1>"),
        Host::Slow => {
            stream.write_all(head.as_bytes())?;
            loop {
                stream.write_all(b".")?;
                thread::sleep(Duration::from_millis(50));
            }
        }
    }
}
