//! Turns each Rust block of `docs/recipes.md` into a module, so that the page is the only copy.

use std::fmt::Write;
use std::path::Path;
use std::{env, error::Error, fs};

const PAGE: &str = "../../docs/recipes.md";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={PAGE}");
    let mut modules = String::new();
    for (number, rest) in fs::read_to_string(PAGE)?
        .split("```rust")
        .enumerate()
        .skip(1)
    {
        let (code, _) = rest.split_once("```").ok_or("a block is not closed")?;
        writeln!(
            modules,
            "mod block_{number} {{{code}}}\npub use block_{number}::*;"
        )?;
    }
    let file = Path::new(&env::var("OUT_DIR")?).join("recipes.rs");
    Ok(fs::write(file, modules)?)
}
