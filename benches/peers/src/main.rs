//! Measures hardstop beside its peers, and prints a Markdown table.
//!
//! `cargo peers [--runs N] [--chart FILE] [GROUP...]` runs the groups whose names start with a
//! `GROUP`, or all. Each run goes to stderr as it is measured. The table on stdout has each row from
//! the run in which its ratio was the median.

mod blocking;
mod chart;
mod children;
mod fetch;
mod interrupt;
mod lateness;
mod locks;
mod measure;
mod pool;
mod report;
mod scopes;
mod server;
mod streams;
mod tokens;

use std::error::Error;
use std::num::NonZero;
use std::process::{Command, Stdio};
use std::{env, fs};

use report::{Group, Row};

/// Each group runs in a process of its own, so that none inherits threads, pinning or a heap.
const ONE_GROUP: &str = "--one-group";

fn groups() -> Vec<Group> {
    let modules = [
        scopes::GROUPS,
        tokens::GROUPS,
        locks::GROUPS,
        streams::GROUPS,
        lateness::GROUPS,
        interrupt::GROUPS,
        pool::GROUPS,
        blocking::GROUPS,
        children::GROUPS,
        fetch::GROUPS,
        server::GROUPS,
    ];
    modules.concat()
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments: Vec<String> = env::args().skip(1).collect();
    if let Some(name) = take_option(&mut arguments, ONE_GROUP)? {
        let group = groups().into_iter().find(|(group, _)| *group == name);
        group.ok_or("no such group")?.1();
        return Ok(());
    }
    let chart_file = take_option(&mut arguments, "--chart")?;
    let runs = take_option(&mut arguments, "--runs")?;
    let runs: NonZero<usize> = (runs.as_deref().unwrap_or("1").parse())
        .map_err(|_| "--runs needs a whole number above zero")?;
    let mut names: Vec<&str> = groups().iter().map(|(name, _)| *name).collect();
    let selects = |wanted: &String, name: &str| name.starts_with(wanted.as_str());
    if let Some(unknown) = (arguments.iter()).find(|it| !names.iter().any(|name| selects(it, name)))
    {
        return Err(format!("no group starts with {unknown:?}; there are {names:?}").into());
    }

    if !arguments.is_empty() {
        names.retain(|name| arguments.iter().any(|wanted| selects(wanted, name)));
    }

    let mut tables = Vec::new();
    for run in 1..=runs.get() {
        let mut table = Vec::new();
        for name in &names {
            let measured = run_group(name)?;
            measured.iter().for_each(|row| eprintln!("run {run} {row}"));
            table.extend(measured);
        }
        tables.push(table);
    }
    let rows = median_rows(&tables);
    println!("{}", Row::HEADER);
    rows.iter().for_each(|row| println!("{row}"));
    if let Some(file) = chart_file {
        fs::write(file, chart::draw(&rows))?;
    }
    Ok(())
}

fn median_rows(tables: &[Vec<Row>]) -> Vec<Row> {
    let median = |index: usize| {
        let mut runs: Vec<&Row> = tables.iter().map(|table| &table[index]).collect();
        runs.sort_by(|a, b| a.ratio.total_cmp(&b.ratio));
        runs[(runs.len() - 1) / 2].clone()
    };
    (0..tables[0].len()).map(median).collect()
}

fn run_group(name: &str) -> Result<Vec<Row>, Box<dyn Error>> {
    let mut command = Command::new(env::current_exe()?);
    let output = command
        .args([ONE_GROUP, name])
        .stderr(Stdio::inherit())
        .output()?;
    if !output.status.success() {
        return Err(format!("group {name} failed: {}", output.status).into());
    }
    String::from_utf8(output.stdout)?
        .lines()
        .map(Row::decode)
        .collect()
}

fn take_option(arguments: &mut Vec<String>, name: &str) -> Result<Option<String>, String> {
    let Some(index) = arguments.iter().position(|argument| argument == name) else {
        return Ok(None);
    };
    arguments.remove(index);
    if index < arguments.len() {
        Ok(Some(arguments.remove(index)))
    } else {
        Err(format!("{name} needs a value"))
    }
}
