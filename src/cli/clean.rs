use super::Context;
use super::completions;
use crate::api;
use crate::api::Words;
use crate::base::error::Result;
use crate::model::slurm::TimeLimit;

#[derive(clap::Args)]
pub struct Args {
    /// Only what has one of these names or globs: an allocation's, or an image's
    names: Vec<String>,
    /// Only cached images
    #[arg(long, conflicts_with = "runs")]
    images: bool,
    /// Only run directories, with the outputs and logs in them
    #[arg(long)]
    runs: bool,
    /// Only what has not been used for so long, such as 12h or 30d
    #[arg(long, value_name = "TIME")]
    older_than: Option<TimeLimit>,
    /// Only on this site
    #[arg(long, value_name = "SITE", add = completions::words(Words::Sites))]
    site: Vec<String>,
    /// List, and delete nothing
    #[arg(long, alias = "dry-run")]
    dryrun: bool,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

pub fn run(args: Args, context: &mut Context) -> Result<u8> {
    let request = api::Clean {
        names: args.names,
        sites: args.site,
        images: args.images,
        runs: args.runs,
        older_than: args.older_than.map_or(0, |time| time.0),
        dryrun: args.dryrun,
    };
    context.confirmed(args.yes, request).map(|_| 0)
}
