//! `top`.

mod live;
mod rows;

use std::io::IsTerminal;

use super::Context;
use super::output::{self, Output};
use super::terminal::{print, say};
use crate::api;
use crate::base::error::Result;

fn why_empty(names: &[String]) -> &'static str {
    match names {
        [] => "Nothing is running. `tow launch` and `tow jobs launch` start work.",
        _ => "Nothing of that name or id is running. `tow top` shows all that is.",
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "Keys: arrows scroll, g shows or hides each node and GPU, q quits. Without a terminal, it prints one reading."
)]
pub struct Args {
    /// Names or ids of allocations, managed jobs or pools; ranges or globs; all if left out
    #[arg(add = super::completions::allocations())]
    names: Vec<String>,
    /// Add a row for each node and GPU
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    output: Output,
}

pub fn run(Args { names, verbose, output }: Args, context: &mut Context) -> Result<u8> {
    let all = context.call(api::Top { names: names.clone() })?;
    if output.is_json() {
        output::json(&all);
    } else if std::io::stdout().is_terminal() && std::io::stdin().is_terminal() {
        live::show(all, names, verbose, context)?;
    } else if all.is_empty() {
        say(why_empty(&names));
    } else {
        print(output::table(
            &rows::TITLES,
            rows::of(&all, verbose).into_iter().map(|row| row.cells.into()),
        ));
    }
    Ok(0)
}
