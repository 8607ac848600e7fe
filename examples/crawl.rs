//! Fetches the URLs in a file, one a line, and sums up the outcomes. Ctrl-C stops it cleanly.
//! It exits with a failure if a line is not a URL, or if no URL gave a page.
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
use hardstop::fetch::{Error, Fetcher, FetcherBuilder, Page, Url};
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
            let total = Some(urls.len() as u64);
            crawl(builder, total, urls.into_iter().map(|url| Ok(Ok(url))))
        }
        [help] if help == "--help" || help == "-h" => {
            println!("{USAGE}");
            Ok(ExitCode::SUCCESS)
        }
        [file] => {
            let path = Path::new(file);
            // A pipe can be read only once, so its lines are not counted.
            let mut total = None;
            if path.is_file() {
                total = Some(read_list(path)?.map_while(Result::ok).flatten().count() as u64);
            }
            crawl(
                builder.allow_private_addresses(allow_private),
                total,
                read_list(path)?,
            )
        }
        _ => Err(USAGE.into()),
    }
}

/// A line of the list: a URL, or what is wrong with the line.
type Line = Result<String, String>;

/// The lines of a file, read as they are needed. Blank lines and `#` comments are skipped.
fn read_list(path: &Path) -> AnyResult<impl Iterator<Item = io::Result<Line>>> {
    let file = File::open(path).map_err(|error| format!("{}: {error}", path.display()))?;
    let text = DecodeReaderBytesBuilder::new()
        .encoding(Some(encoding_rs::UTF_8))
        .bom_override(true)
        .build(file);
    // `lines` does not end a line at a lone carriage return.
    let lines = BufReader::new(text).lines().flat_map(|line| match line {
        Ok(line) => line.split('\r').map(|it| Ok(it.to_owned())).collect(),
        Err(error) => vec![Err(error)],
    });
    Ok(lines.zip(1u64..).filter_map(|(line, number)| {
        let name_line = |reason| format!("{}, line {number}: {reason}", path.display());
        let url = line.map(|line| url_in(&line).map_err(name_line).transpose());
        url.transpose()
    }))
}

/// The URL that starts a line, before any tab or comment. In double quotes, anything may follow it.
fn url_in(line: &str) -> Result<Option<String>, String> {
    let line = line.trim();
    let url = if let Some(quoted) = line.strip_prefix('"') {
        quoted.split_once('"').ok_or("its quote is not closed")?.0
    } else if line.starts_with('#') {
        ""
    } else {
        let field = line.split('\t').next().unwrap_or(line);
        let url = field.split(" #").next().unwrap_or(field).trim_end();
        if url.contains([',', ';', '|', '"']) || url.contains(char::is_whitespace) {
            let reason = "it is not clear where the URL ends; put it in double quotes";
            return Err(reason.to_owned());
        }
        url
    };
    if url.is_empty() {
        return Ok(None);
    }
    if url.contains(char::REPLACEMENT_CHARACTER) {
        return Err("the URL is not UTF-8; save the file in that encoding".to_owned());
    }
    match Url::parse(url) {
        Ok(parsed) if ["http", "https"].contains(&parsed.scheme()) => Ok(Some(url.to_owned())),
        Ok(_) | Err(url::ParseError::RelativeUrlWithoutBase) => {
            Err("it does not start with http:// or https://".to_owned())
        }
        Err(reason) => Err(reason.to_string()),
    }
}

fn without_credentials(url: &str) -> String {
    let mut url = Url::parse(url).expect("it has been parsed before");
    // These fail only for a URL that cannot have any.
    let _ = url.set_username("");
    let _ = url.set_password(None);
    url.into()
}

fn crawl(
    builder: FetcherBuilder,
    total: Option<u64>,
    lines: impl Iterator<Item = io::Result<Line>>,
) -> AnyResult<ExitCode> {
    let (fetcher, token) = (builder.build()?, Token::root());
    let on_interrupt = token.clone();
    ctrlc::set_handler(move || on_interrupt.cancel_with("interrupted"))?;
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.set_style(ProgressStyle::with_template(
        "{wide_bar} {pos}/{len} {elapsed}",
    )?);
    bar.enable_steady_tick(Duration::from_millis(200));

    let (mut unreadable, mut bad_lines) = (None, 0);
    let lines = lines.map_while(|line| line.map_err(|error| unreadable = Some(error)).ok());
    let urls = lines.filter_map(|line| {
        if let Err(message) = &line {
            bar.suspend(|| eprintln!("crawl: {message}"));
            bad_lines += 1;
        }
        line.ok()
    });
    let (mut out, mut outcomes) = (io::stdout(), BTreeMap::new());
    let each = |url: String, result: Result<Page, Error>| {
        let outcome = outcome(&result);
        let line = match &result {
            Ok(page) => {
                let url = without_credentials(page.url.as_str());
                format!("{url}, {} bytes", page.body.len())
            }
            Err(error @ Error::Stopped(_)) => format!("{}, {error}", without_credentials(&url)),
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
    if let Some(error) = unreadable {
        return Err(error.into());
    }
    if bad_lines > 0 {
        return Err(format!("lines that were skipped: {bad_lines}").into());
    }
    if fetcher.stats().fetched == 0 {
        return Err("no page was fetched".into());
    }
    Ok(ExitCode::SUCCESS)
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

#[test]
fn a_line_gives_its_url_or_says_what_is_wrong() {
    let url = "http://a.test/x#y";
    for form in [
        "URL",
        " URL\t",
        "URL\tTitle",
        "\"URL\"",
        "\"URL\",Title",
        "URL # caf\u{fffd}",
    ] {
        assert_eq!(url_in(&form.replace("URL", url)), Ok(Some(url.into())));
    }
    for blank in ["", "  ", "# caf\u{fffd}"] {
        assert_eq!(url_in(blank), Ok(None));
    }
    for form in [
        "URL,Title",
        "URL;Title",
        "URL Title",
        "\"URL",
        "URL\u{fffd}",
        "me:pw@a.test",
    ] {
        assert!(url_in(&form.replace("URL", url)).is_err(), "{form}");
    }
    assert_eq!(without_credentials("http://me:secret@a.test/x#y"), url);
}
