//! A sweep: one job for every combination of an env file, a value of each axis, and a copy.
//!
//! Members are worked out by their position, so that a large sweep is never held in memory.

use serde::{Deserialize, Serialize};

use super::{Assignment, Variables, check_environment};
use crate::base::error::{Error, Result};

pub const MOST_JOBS: u32 = 100_000;
const MAX_BYTES: usize = 32 << 20;

pub struct Sweep {
    /// Empty if it has no env files.
    pub files: Vec<Member>,
    /// The values of each swept variable. The last axis varies fastest.
    pub axes: Vec<Vec<Assignment>>,
    pub copies: u32,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Member {
    /// The env file that it came from, if any.
    pub file: Option<String>,
    pub variables: Vec<Assignment>,
    /// The first so many variables are shown in listings.
    #[serde(skip)]
    pub swept: usize,
}

impl Member {
    pub fn size(&self) -> usize {
        self.variables.iter().map(Assignment::size).sum()
    }
}

impl Sweep {
    /// So many jobs with no variables of their own.
    pub fn of(copies: u32) -> Self {
        Self { files: Vec::new(), axes: Vec::new(), copies }
    }

    pub fn jobs(&self) -> u32 {
        let sizes = self.axes.iter().map(Vec::len).chain([self.files.len().max(1)]);
        sizes.fold(self.copies, |jobs, size| jobs.saturating_mul(size as u32))
    }

    pub fn members(&self) -> impl Iterator<Item = Member> {
        (0..self.jobs()).map(|position| {
            let (mut rest, mut variables) = ((position / self.copies) as usize, Vec::new());
            for values in self.axes.iter().rev() {
                variables.insert(0, values[rest % values.len()].clone());
                rest /= values.len();
            }
            let file = self.files.get(rest).cloned().unwrap_or_default();
            variables.extend(file.variables);
            Member { file: file.file, variables, swept: self.axes.len() }
        })
    }

    /// Each value once, however many jobs have it.
    pub fn values(&self) -> impl Iterator<Item = &Assignment> {
        self.axes.iter().chain(self.files.iter().map(|file| &file.variables)).flatten()
    }

    /// The variables that every job has. One whose value differs between jobs has `placeholder`.
    pub fn shared(&self, placeholder: &str) -> Vec<Assignment> {
        let one_of = |values: &[&Assignment]| match values.iter().all(|own| *own == values[0]) {
            true => values[0].clone(),
            false => Assignment { value: placeholder.into(), ..values[0].clone() },
        };
        let mut by_name = indexmap::IndexMap::<&str, Vec<&Assignment>>::new();
        for file in &self.files {
            let last: indexmap::IndexMap<_, _> =
                file.variables.iter().map(|own| (own.name.as_str(), own)).collect();
            last.into_iter().for_each(|(name, own)| by_name.entry(name).or_default().push(own));
        }
        let in_all_files = by_name.into_values().filter(|values| values.len() == self.files.len());
        let swept = self.axes.iter().map(|values| values.iter().collect::<Vec<_>>());
        swept.chain(in_all_files).map(|values| one_of(&values)).collect()
    }

    /// Marks the variables that the task holds secret.
    pub fn keep_secrets_of(&mut self, task: &Variables) {
        let files = self.files.iter_mut().map(|file| &mut file.variables);
        for own in self.axes.iter_mut().chain(files).flatten() {
            own.secret |= task.is_secret(&own.name);
        }
    }

    pub fn check(&self) -> Result<()> {
        match self.jobs() {
            0 => return Err(Error::usage("the sweep has no jobs")),
            1..=MOST_JOBS => {}
            _ => {
                return Err(Error::usage(format!("the sweep has more than {MOST_JOBS} jobs"))
                    .hint("launch it in parts"));
            }
        }
        self.values().try_for_each(Assignment::check)?;
        self.members().try_fold(0, |total, member| {
            check_environment(member.size())?;
            Self::check_size(total + member.size())
        })?;
        Ok(())
    }

    /// Passes on the size of the jobs' variables so far, unless it is too much.
    pub fn check_size(bytes: usize) -> Result<usize> {
        if bytes > MAX_BYTES {
            return Err(Error::usage(
                "the variables of the sweep's jobs pass the limit of 32 MiB in all",
            )
            .hint("give what all jobs share with --env-file, or launch the sweep in parts"));
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all(name: &str, values: &[&str]) -> Vec<Assignment> {
        let one = |value: &&str| Assignment {
            name: name.into(),
            value: value.to_string(),
            secret: false,
        };
        values.iter().map(one).collect()
    }

    fn show(variables: &[Assignment]) -> String {
        variables.iter().map(|own| format!("{}{}", own.name, own.value)).collect()
    }

    #[test]
    fn files_vary_slowest_and_copies_fastest() {
        let file = |variables| Member { variables, ..Member::default() };
        let files =
            vec![file([all("F", &["x"]), all("G", &["y"])].concat()), file(all("F", &["x"]))];
        let sweep = Sweep { files, axes: vec![all("A", &["1"]), all("B", &["2", "3"])], copies: 2 };
        let members: Vec<_> = sweep.members().map(|member| show(&member.variables)).collect();
        let each = ["A1B2FxGy", "A1B3FxGy", "A1B2Fx", "A1B3Fx"];
        assert_eq!(members, each.map(|own| [own; 2]).concat());
        assert_eq!(show(&sweep.shared("?")), "A1B?Fx");
    }
}
