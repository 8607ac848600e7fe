//! Pairs our runs with a peer's, and turns them into rows.

use std::error::Error;
use std::fmt;

use crate::measure::median;

/// A name to select it by, and a function that calls [`compare`]. Only rows may go to stdout.
pub(crate) type Group = (&'static str, fn());

/// What a row must show.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    None,
    /// At least this many times better than the peer.
    Times(f64),
    /// At most this many times worse.
    Within(f64),
}

/// One figure that both sides give.
#[derive(Clone, Copy)]
pub(crate) struct Metric<'a> {
    pub(crate) work: &'a str,
    /// Lower is better, unless the unit ends in `/s`.
    pub(crate) unit: &'a str,
    pub(crate) target: Target,
}

pub(crate) fn metric<'a>(work: &'a str, unit: &'a str, target: Target) -> Metric<'a> {
    Metric { work, unit, target }
}

/// [`compare_all`] for one figure.
pub(crate) fn compare(
    metric: Metric<'_>,
    peer_name: &str,
    pairs: usize,
    mut ours: impl FnMut() -> f64,
    mut peer: impl FnMut() -> f64,
) {
    compare_all([metric], peer_name, pairs, || [ours()], || [peer()]);
}

/// Runs both sides `pairs` times, taking turns to go first, and reports a row for each metric. The
/// ratio is the median of the pairs' ratios.
pub(crate) fn compare_all<const N: usize>(
    metrics: [Metric<'_>; N],
    peer_name: &str,
    pairs: usize,
    mut ours: impl FnMut() -> [f64; N],
    mut peer: impl FnMut() -> [f64; N],
) {
    let run_pair = |pair: usize| match pair % 2 {
        0 => (ours(), peer()),
        _ => {
            let first = peer();
            (ours(), first)
        }
    };
    let runs: Vec<([f64; N], [f64; N])> = (0..pairs).map(run_pair).collect();
    for (index, Metric { work, unit, target }) in metrics.into_iter().enumerate() {
        let over = |pick: fn(f64, f64) -> f64| {
            median(
                runs.iter()
                    .map(|(ours, peer)| pick(ours[index], peer[index]))
                    .collect(),
            )
        };
        let (ours, peer) = (over(|ours, _| ours), over(|_, peer| peer));
        let ratio = if unit.ends_with("/s") {
            over(|ours, peer| ours / peer)
        } else {
            over(|ours, peer| peer / ours)
        };
        let target = match target {
            Target::None => 0.0,
            Target::Times(times) => times,
            Target::Within(times) => 1.0 / times,
        };
        println!("{work}\t{peer_name}\t{unit}\t{ours}\t{peer}\t{ratio}\t{target}");
    }
}

/// A crate's name with the version that this program was built with.
pub(crate) fn versioned(package: &str) -> String {
    let entry = format!("name = \"{package}\"\nversion = \"");
    let (_, rest) = (include_str!("../../../Cargo.lock").rsplit_once(&entry))
        .unwrap_or_else(|| panic!("{package} is not in Cargo.lock"));
    format!(
        "{package} {}",
        rest.split(['"', '+']).next().unwrap_or(rest)
    )
}

#[derive(Clone)]
pub(crate) struct Row {
    pub(crate) work: String,
    pub(crate) peer_name: String,
    unit: String,
    ours: f64,
    peer: f64,
    /// Above 1 where hardstop is ahead.
    pub(crate) ratio: f64,
    /// The least ratio that will do, or 0.
    pub(crate) target: f64,
}

impl Row {
    pub(crate) const HEADER: &str = "\
        | Work | hardstop | Peer | Peer's figure | Ratio | Target |\n\
        |---|--:|---|--:|--:|---|";

    pub(crate) fn decode(line: &str) -> Result<Row, Box<dyn Error>> {
        let fields: Vec<&str> = line.split('\t').collect();
        let [work, peer_name, unit, ours, peer, ratio, target] = fields[..] else {
            return Err(format!("not a row: {line:?}").into());
        };
        Ok(Row {
            work: work.to_owned(),
            peer_name: peer_name.to_owned(),
            unit: unit.to_owned(),
            ours: ours.parse()?,
            peer: peer.parse()?,
            ratio: ratio.parse()?,
            target: target.parse()?,
        })
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Row {
            work,
            peer_name,
            unit,
            ..
        } = self;
        let (ours, peer, ratio) = (short(self.ours), short(self.peer), short(self.ratio));
        write!(
            f,
            "| {work} | {ours} {unit} | {peer_name} | {peer} {unit} | {ratio}× |"
        )?;
        if self.target > 0.0 {
            let verdict = if self.ratio >= self.target {
                "met"
            } else {
                "**missed**"
            };
            write!(f, " {}×, {verdict}", (self.target * 100.0).round() / 100.0)?;
        }
        f.write_str(" |")
    }
}

/// About three significant digits.
pub(crate) fn short(value: f64) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}")
}
