//! The words that name managed jobs.

use crate::api::{self, Words};
use crate::base::error::Result;
use crate::cli::completions;

#[derive(clap::Args)]
pub struct WhichArgs {
    /// An id, a sweep's range such as 7-56, or a name or glob
    #[arg(value_name = "JOB", add = completions::words(Words::ManagedJobs))]
    words: Vec<String>,
    /// A name, even if it looks like an id
    #[arg(short, long)]
    name: Vec<String>,
}

/// An id or a range of ids; any other word is a name or a glob.
pub fn parse(word: String) -> api::Which {
    let (first, last) = word.split_once('-').unwrap_or((&word, &word));
    let range = first.parse().ok().zip(last.parse().ok());
    range.map_or(api::Which::Name(word), |(first, last)| api::Which::Range(first, last))
}

impl WhichArgs {
    pub fn is_empty(&self) -> bool {
        self.words.is_empty() && self.name.is_empty()
    }

    /// The first word that is SITE:SLURM_ID.
    pub fn first_slurm_job(&self) -> Option<String> {
        self.words.iter().find(|word| api::is_slurm_job(word)).cloned()
    }

    /// Takes out the words that are SITE:SLURM_ID.
    pub fn take_slurm_jobs(&mut self) -> Vec<String> {
        self.words.extract_if(.., |word| api::is_slurm_job(word)).collect()
    }

    pub fn jobs(self) -> Vec<api::Which> {
        self.name
            .into_iter()
            .map(api::Which::Name)
            .chain(self.words.into_iter().map(parse))
            .collect()
    }

    /// Like `jobs`, for a command that must name some.
    pub fn required(self) -> Result<Vec<api::Which>> {
        let jobs = self.jobs();
        api::named(&jobs).map(|_| jobs)
    }
}
