//! From a sweep's flags to the variables of each of its jobs.

use crate::base::error::{Error, Result};
use crate::cli::task_args::read_env_file;
use crate::model::task::{Assignment, Member, Sweep};

#[derive(clap::Args)]
#[command(next_help_heading = "Sweep (one job for every combination)")]
pub struct SweepArgs {
    /// A variable and its values, such as LR=0.01,0.1; write \, for a comma in a value
    #[arg(long, value_name = "NAME=A,B")]
    sweep: Vec<String>,
    /// Env files, each a set of values; quote the glob
    #[arg(long, value_name = "GLOB")]
    env_files: Vec<String>,
    /// So many of each, told apart by SKYPILOT_JOB_RANK
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    num_jobs: Option<u32>,
    /// Run at most so many at once
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_parallel: Option<u32>,
    /// Run them all on so many batch jobs, each of which runs `setup` once
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub workers: Option<u32>,
}

pub fn files(globs: &[String]) -> Result<Vec<Member>> {
    let mut paths = indexmap::IndexSet::new();
    for pattern in globs {
        let options =
            glob::MatchOptions { require_literal_leading_dot: true, ..Default::default() };
        let mut found: Vec<_> =
            glob::glob_with(pattern, options).into_iter().flatten().flatten().collect();
        if std::path::Path::new(pattern).is_file() {
            found = vec![pattern.into()];
        }
        found.retain(|path| path.is_file());
        if found.is_empty() {
            return Err(Error::usage(format!("no file matches {pattern}"))
                .hint("paths start from the current directory"));
        }
        paths.extend(found);
    }
    let mut total = 0;
    let member = |path: std::path::PathBuf| {
        let member = Member {
            file: Some(path.display().to_string()),
            variables: read_env_file(&path)?,
            swept: 0,
        };
        total = Sweep::check_size(total + member.size())?;
        Ok(member)
    };
    paths.into_iter().map(member).collect()
}

fn axis(flag: &str) -> Result<(&str, Vec<String>)> {
    let wrong = || {
        Error::usage(format!("--sweep {flag} is not a variable and its values"))
            .hint("write --sweep LR=0.01,0.1")
    };
    let (name, list) = flag.split_once('=').ok_or_else(wrong)?;
    let values: Vec<_> =
        list.replace("\\,", "\0").split(',').map(|value| value.replace('\0', ",")).collect();
    if values.iter().any(String::is_empty) { Err(wrong()) } else { Ok((name, values)) }
}

impl SweepArgs {
    /// `stated` are the names of `--env` and `--secret`, which beat a file's.
    pub fn sweep(&self, stated: &[String]) -> Result<Sweep> {
        let mut sweep =
            Sweep { files: files(&self.env_files)?, ..Sweep::of(self.num_jobs.unwrap_or(1)) };
        let mut taken = stated.to_vec();
        for flag in &self.sweep {
            let (name, values) = axis(flag)?;
            if taken.iter().any(|own| own == name) {
                return Err(Error::usage(format!("{name} is given twice"))
                    .hint("give it in one --sweep, and in no --env or --secret"));
            }
            taken.push(name.into());
            let assign = |value| Assignment { name: name.into(), value, secret: false };
            sweep.axes.push(values.into_iter().map(assign).collect());
        }
        for file in &mut sweep.files {
            file.variables.retain(|own| !taken.contains(&own.name));
        }
        sweep.check().map(|()| sweep)
    }
}
