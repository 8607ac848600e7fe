//! Parsing one robots.txt, and matching URLs against it, by RFC 9309.
//!
//! Patterns and URLs are brought to one spelling before they are compared, so that it does not
//! matter which characters either of them percent-encodes.

use std::cmp::Reverse;
use std::fmt::Write;
use std::time::Duration;

use url::{Position, Url};

/// The least that the RFC requires a crawler to read.
const MAX_PARSED: usize = 500 * 1024;

/// The products that browsers name in their user agents.
const BROWSER_PRODUCTS: &str = "mozilla applewebkit gecko trident chrome chromium headlesschrome \
    crios firefox fxios safari edg edge opera opr presto msie ubuntu version mobile build";

#[derive(Clone, Copy, PartialEq)]
enum Field {
    UserAgent,
    Allow,
    Disallow,
    CrawlDelay,
}

#[derive(Default)]
pub(super) struct Rules {
    /// A line for each rule, in order of precedence: `+` to allow or `-` to forbid, then its pattern.
    lines: Box<str>,
    pub(super) crawl_delay: Duration,
}

/// What a file says to one audience: this crawler by name, or every crawler.
#[derive(Default)]
struct Section {
    exists: bool,
    takes_rules: bool,
    takes_delay: bool,
    rules: Vec<String>,
    crawl_delay: Duration,
}

impl Rules {
    /// The rules for a crawler that goes by any of `names`.
    pub(super) fn parse(file: &[u8], names: &[String]) -> Rules {
        let decoded = from_utf16(file);
        let file = decoded.as_ref().map_or(file, String::as_bytes);
        let mut sections = [Section::default(), Section::default()];
        let (mut follows_rule, mut follows_delay) = (false, false);
        for (field, value) in lines(file).filter_map(parse_line) {
            let text = String::from_utf8_lossy(value);
            let name = first_name(&text);
            let is_named = names.iter().any(|ours| ours.eq_ignore_ascii_case(name));
            for (section, is_addressed) in sections.iter_mut().zip([is_named, name == "*"]) {
                match field {
                    // A delay is for the agents just above it, but does not end their group (2.2.4).
                    Field::UserAgent => {
                        section.exists |= is_addressed;
                        section.takes_rules =
                            is_addressed || (section.takes_rules && !follows_rule);
                        section.takes_delay = is_addressed
                            || (section.takes_delay && !follows_rule && !follows_delay);
                    }
                    Field::CrawlDelay if section.takes_delay => {
                        let delay =
                            parse_seconds(first_name(&text).trim_end_matches(char::is_alphabetic))
                                .unwrap_or_default();
                        section.crawl_delay = section.crawl_delay.max(delay);
                    }
                    Field::Allow | Field::Disallow if section.takes_rules && !value.is_empty() => {
                        section.rules.push(rule_line(field == Field::Allow, value));
                    }
                    _ => {}
                }
            }
            follows_delay = field == Field::CrawlDelay;
            follows_rule = field != Field::UserAgent && (follows_rule || !follows_delay);
        }
        let [named, everyone] = sections;
        let mut section = if named.exists { named } else { everyone };
        // The longest pattern decides, and of two that are equally long, the one that allows.
        section
            .rules
            .sort_by_key(|rule| (Reverse(rule.len()), rule.starts_with('-')));
        Rules {
            lines: section.rules.concat().into(),
            crawl_delay: section.crawl_delay,
        }
    }

    /// Fails if the scope stops, since a site can make its rules many and its URLs long.
    pub(super) fn allow(&self, url: &Url) -> Result<bool, crate::Error> {
        if self.lines.is_empty() {
            return Ok(true);
        }
        let target = url[Position::BeforePath..Position::AfterQuery].as_bytes();
        let target = if target.is_empty() { b"/" } else { target };
        let decoded = normalize(target, Syntax::Url);
        // A pattern with no `?` cannot tell that it is in the query, so it keeps its `%2F`.
        let as_path = url.query().map(|_| normalize(target, Syntax::UrlAsPath));
        let as_path = as_path.filter(|it| *it != decoded);
        for line in self.lines.lines() {
            crate::check()?;
            let (verdict, pattern) = line.split_at(1);
            if matches(pattern, &decoded) || as_path.as_ref().is_some_and(|it| matches(pattern, it))
            {
                return Ok(verdict == "+");
            }
        }
        Ok(true)
    }

    pub(super) fn bytes(&self) -> usize {
        self.lines.len()
    }
}

/// The names that robots.txt may know a user agent by.
pub(super) fn names_in(user_agent: &str) -> Vec<String> {
    let is_browser = |word: &str| {
        let mut products = BROWSER_PRODUCTS.split(' ');
        products.any(|product| product.eq_ignore_ascii_case(first_name(word)))
    };
    let is_compatible = user_agent.contains("compatible;");
    let first = first_name(user_agent.trim());
    if !is_compatible && !is_browser(first) && !first.is_empty() {
        return vec![first.to_owned()];
    }
    // The crawler's own name has a version or follows `compatible`. If no word does, any may be it.
    let (mut marked, mut others) = (Vec::new(), vec![first]);
    let mut previous = "";
    let words = user_agent.split([' ', ';', ',', '(', ')', '[', ']']);
    for word in words.filter(|word| !word.is_empty()) {
        let is_address = word.contains([':', '@']) || word.starts_with('+');
        if !is_browser(word) && !is_address && previous != "like" {
            if word.contains('/') || previous == "compatible" {
                marked.push(first_name(word));
            } else {
                others.push(first_name(word));
            }
        }
        previous = word;
    }
    let mut names = if marked.is_empty() { others } else { marked };
    names.retain(|name| !name.is_empty());
    names.into_iter().map(str::to_owned).collect()
}

/// The name that `text` starts with: `examplebot` in `examplebot/1.0` and in `examplebot*`.
fn first_name(text: &str) -> &str {
    let mut words = text.split(['/', ' ', '\t', ';', ',', '(', ')']);
    let word = words.next().unwrap_or_default();
    word.strip_suffix('*')
        .filter(|name| !name.is_empty())
        .unwrap_or(word)
}

/// A number of seconds, which may have a fraction. One that is too large saturates.
pub(super) fn parse_seconds(text: &str) -> Option<Duration> {
    let seconds = text.parse().ok().filter(|&seconds: &f64| seconds >= 0.0)?;
    Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

/// The text of a file that an editor saved as UTF-16, with its byte-order mark.
fn from_utf16(file: &[u8]) -> Option<String> {
    let to_unit = match file {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return None,
    };
    let units = Vec::from_iter(file.as_chunks().0.iter().copied().map(to_unit));
    let mut text = String::from_utf16_lossy(&units);
    if file.len() > MAX_PARSED {
        // The download may have been cut in the midst of this line.
        text.truncate(text.rfind(['\r', '\n']).unwrap_or(0));
    }
    Some(text)
}

/// The lines that end within the limit on size.
fn lines(file: &[u8]) -> impl Iterator<Item = &[u8]> {
    let is_line_end = |byte: &u8| b"\r\n\0".contains(byte);
    let end = match file.get(..=MAX_PARSED) {
        Some(start) => start.iter().rposition(is_line_end).unwrap_or(0),
        None => file.len(),
    };
    let mut file = file[..end].trim_ascii_start();
    while let Some(rest) = file.strip_prefix("\u{feff}".as_bytes()) {
        file = rest.trim_ascii_start();
    }
    file.split(is_line_end)
}

/// Also reads the misspellings that sites commonly make, and a line that lacks its colon.
fn parse_line(line: &[u8]) -> Option<(Field, &[u8])> {
    let line = line.split(|&byte| byte == b'#').next()?.trim_ascii();
    let split_at = |separators: &[u8]| {
        let at = line.iter().position(|byte| separators.contains(byte))?;
        let field = match &line[..at].trim_ascii().to_ascii_lowercase()[..] {
            b"user-agent" | b"user agent" | b"useragent" => Field::UserAgent,
            b"allow" | b"alow" | b"allaw" => Field::Allow,
            b"disallow" | b"dissallow" | b"dissalow" | b"disalow" => Field::Disallow,
            b"diasllow" | b"disallaw" => Field::Disallow,
            b"crawl-delay" | b"crawl delay" | b"crawldelay" => Field::CrawlDelay,
            _ => return None,
        };
        Some((field, line[at + 1..].trim_ascii()))
    };
    split_at(b":").or_else(|| split_at(b" \t"))
}

fn rule_line(allows: bool, pattern: &[u8]) -> String {
    let verdict = if allows { '+' } else { '-' };
    format!("{verdict}{}\n", normalize(pattern, Syntax::Pattern))
}

#[derive(Clone, Copy, PartialEq)]
enum Syntax {
    /// `*` and a final `$` are operators.
    Pattern,
    Url,
    /// A URL whose query is spelled as if it were part of the path.
    UrlAsPath,
}

/// Decodes every printable ASCII character and encodes every other byte, with these exceptions: a
/// literal `*` or `$` is always encoded, `%25` stays, and so do `%2F` and `%3F` before the query,
/// where decoding them would name another resource.
fn normalize(mut input: &[u8], syntax: Syntax) -> String {
    let mut output = String::with_capacity(input.len());
    let mut is_in_query = false;
    while let [first, rest @ ..] = input {
        let escape = decode_escape(input);
        let byte = escape.unwrap_or(*first);
        input = if escape.is_some() { &rest[2..] } else { rest };
        let is_raw = escape.is_none();
        let is_plain = match byte {
            b'*' => is_raw && syntax == Syntax::Pattern,
            b'$' => is_raw && syntax == Syntax::Pattern && input.is_empty(),
            b'%' => is_raw,
            b'/' | b'?' => is_raw || is_in_query,
            _ => byte.is_ascii_graphic(),
        };
        is_in_query |= *first == b'?' && syntax != Syntax::UrlAsPath;
        if is_plain {
            output.push(byte.into());
        } else {
            let _ = write!(output, "%{byte:02X}");
        }
    }
    output
}

/// The byte that `input` starts with, if it is percent-encoded.
fn decode_escape(input: &[u8]) -> Option<u8> {
    let [b'%', high, low, ..] = *input else {
        return None;
    };
    let digit = |byte| char::from(byte).to_digit(16);
    u8::try_from(digit(high)? * 16 + digit(low)?).ok()
}

/// Takes time linear in both lengths: each piece between wildcards is matched as early as it can
/// be, which leaves the most for the others, so nothing is ever tried twice.
fn matches(pattern: &str, target: &str) -> bool {
    let anchored = pattern.strip_suffix('$');
    let mut pieces = anchored.unwrap_or(pattern).split('*');
    let Some(mut rest) = pieces.next().and_then(|start| target.strip_prefix(start)) else {
        return false;
    };
    if anchored.is_some() {
        let Some(end) = pieces.next_back() else {
            return rest.is_empty();
        };
        let Some(middle) = rest.strip_suffix(end) else {
            return false;
        };
        rest = middle;
    }
    for piece in pieces {
        let Some((_, after)) = rest.split_once(piece) else {
            return false;
        };
        rest = after;
    }
    true
}
