//! What one robots.txt allows.
//!
//! robotxt does the parsing and matching. It departs from RFC 9309 in how it forms groups, so parts
//! of the file are blanked first. That keeps the file's length, which the parser's limit goes by.

use std::time::Duration;

use robotxt::{Robots, Rule};
use url::{Position, Url};

/// About what a rule takes beside its text.
const RULE_BYTES: usize = 100;
/// Up to this many rules times bytes of path are compared in one call, which cannot be stopped.
const UNCHECKED_WORK: usize = 1 << 18;
/// What may follow a crawler's name, in its own header and in a file.
const AFTER_NAME: [char; 6] = ['/', ' ', '\t', ';', '(', ')'];

pub(super) struct Rules {
    robots: Robots,
    pub(super) crawl_delay: Duration,
}

impl Rules {
    pub(super) fn none() -> Rules {
        Rules {
            robots: Robots::allow_all(),
            crawl_delay: Duration::ZERO,
        }
    }

    pub(super) fn parse(mut file: Vec<u8>, name: &str) -> Rules {
        // Sitemaps would only take room in the cache.
        lines(&mut file, "site").for_each(|line| line.fill(b' '));
        lines(&mut file, "user").for_each(blank_after_name);
        let crawl_delay = Robots::parse(&file, name).crawl_delay().unwrap_or_default();
        // A delay is for the agents just above it, but must not end their group (2.2.4).
        lines(&mut file, "crawl").for_each(|line| line.fill(b' '));
        let robots = Robots::parse(&file, name);
        Rules {
            robots,
            crawl_delay,
        }
    }

    /// Fails if the scope stops, since a site can make its rules and its URLs slow to compare.
    pub(super) fn allow(&self, url: &Url) -> Result<bool, crate::Error> {
        let path = &url[Position::BeforePath..Position::AfterQuery];
        let by_precedence = self.robots.rules();
        if by_precedence.len() * path.len() <= UNCHECKED_WORK {
            return Ok(self.robots.is_allowed(path));
        }
        for rule in by_precedence {
            crate::check()?;
            if rule.is_match(path) {
                return Ok(rule.is_allow());
            }
        }
        Ok(true)
    }

    pub(super) fn bytes(&self) -> usize {
        let bytes = |rule: &Rule| RULE_BYTES + rule.pattern().len();
        self.robots.rules().iter().map(bytes).sum()
    }
}

/// The name that robots.txt knows a user agent by.
pub(super) fn name_in(user_agent: &str) -> &str {
    let named = (user_agent.split_once("compatible;")).map_or(user_agent, |it| it.1);
    named
        .trim_start()
        .split(AFTER_NAME)
        .next()
        .unwrap_or_default()
}

/// The lines whose key starts with `start`.
fn lines<'a>(file: &'a mut [u8], start: &'a str) -> impl Iterator<Item = &'a mut [u8]> {
    let mark = "\u{feff}".as_bytes();
    let first = if file.starts_with(mark) {
        mark.len()
    } else {
        0
    };
    let lines = file[first..].split_mut(|byte| b"\r\n\0".contains(byte));
    lines.filter(|line| {
        let key = line.trim_ascii_start().get(..start.len());
        key.is_some_and(|key| key.eq_ignore_ascii_case(start.as_bytes()))
    })
}

/// Makes `User-agent: Bot/1.0` name `Bot`.
fn blank_after_name(line: &mut [u8]) {
    (line.iter_mut())
        .skip_while(|byte| **byte != b':')
        .skip(1)
        .skip_while(|byte| byte.is_ascii_whitespace())
        .skip_while(|byte| !AFTER_NAME.contains(&char::from(**byte)))
        .for_each(|byte| *byte = b' ');
}
