//! The variables that `jobs retry` was given, for one launch. No I/O but reading the database.
//!
//! A job reads its task's variables, then the launch's `members.sh`, then the secrets. So a new value
//! is a line at the end of `members.sh`, for the retried jobs alone.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::api::JobsRetry;
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::shell::export;
use crate::base::text;
use crate::model::filter::RunFilter;
use crate::model::task::{Assignment, MASK, Member, Variables};
use crate::script;
use crate::store::{LaunchRecord, RunRecord, Store};

pub struct NewValues {
    /// For every retried job; none is a secret.
    common: Vec<Assignment>,
    /// The same for the jobs of each env file, by its path.
    files: HashMap<String, Vec<Assignment>>,
    secret_names: Vec<String>,
    /// The launch's file of secrets.
    pub secrets: String,
    /// Those that are the same for all the jobs.
    pub common_secrets: String,
}

/// The one of `files` that a run came from. Its label starts with that path.
fn file_of<'a, T>(run: &RunRecord, files: &'a HashMap<String, T>) -> Option<&'a T> {
    let ends = run.label.match_indices(' ').map(|(at, _)| at).chain([run.label.len()]);
    ends.rev().find_map(|end| files.get(&run.label[..end]))
}

fn has(run: &RunRecord, name: &str) -> bool {
    run.parameters.iter().any(|(own, _)| own == name)
}

fn is_swept(run: &RunRecord, name: &str) -> bool {
    format!(" {}", run.label).contains(&format!(" {name}="))
}

impl NewValues {
    /// Fails unless every job has all its secrets. Adds the names of new ones to `launch`.
    pub fn new(
        request: &JobsRetry,
        launch: &mut LaunchRecord,
        store: &Store,
        caller: &Caller,
    ) -> Result<Self> {
        let mut given = Variables::default();
        request.variables.iter().try_for_each(|own| given.assign(own))?;
        given.require_all()?;
        let new = given
            .secrets()
            .map(|(name, _)| name.to_string())
            .filter(|name| !launch.secrets.contains(name));
        let new: Vec<_> = new.collect();
        launch.secrets.extend(new);
        let split = |all: &[Assignment]| -> (Vec<_>, Vec<_>) {
            let marked = all.iter().map(|own| Assignment {
                secret: launch.secrets.contains(&own.name),
                ..own.clone()
            });
            marked.partition(|own| own.secret)
        };
        let (common_secrets, common) = split(&request.variables);
        let files: HashMap<_, _> = request
            .env_files
            .iter()
            .filter_map(|Member { file, variables, .. }| Some((file.clone()?, split(variables))))
            .collect();

        let all = RunFilter::launch(launch);
        let mut own_names = BTreeSet::new();
        for run in store.each_run(&all)? {
            own_names.extend(run?.parameters.into_iter().map(|(name, _)| name));
        }
        let (mut members, mut unused, mut matched) =
            (Vec::new(), BTreeSet::new(), files.is_empty());
        for run in store.each_run(&all)?.filter(|run| !run.as_ref().is_ok_and(|run| run.task > 0)) {
            let run = run?;
            let (secrets, plain) = file_of(&run, &files).cloned().unwrap_or_default();
            matched |= file_of(&run, &files).is_some();
            unused.extend(
                plain
                    .into_iter()
                    .map(|own| own.name)
                    .filter(|name| !has(&run, name) && given.get(name).is_none()),
            );
            let mut own = Variables::default();
            let needed =
                launch.secrets.iter().filter(|name| has(&run, name) || !own_names.contains(*name));
            needed.for_each(|name| own.require(name));
            common_secrets.iter().chain(&secrets).try_for_each(|secret| own.assign(secret))?;
            own.require_all()?;
            members.extend((!secrets.is_empty()).then_some((run.member(), secrets)));
        }
        if !matched {
            caller.warn(format!(
                "no job of {} came from these env files; give their paths as at launch",
                launch.name
            ));
        }
        if !unused.is_empty() {
            caller.warn(format!(
                "not taken from the env files at launch, so not now either: {}; --env sets them",
                text::list(unused)
            ));
        }
        let shared: String =
            common_secrets.iter().map(|own| export(&own.name, &own.value)).collect();
        let is_in_all =
            |own: &&Assignment| members.iter().all(|(_, secrets)| secrets.contains(own));
        let in_all_files: String = members
            .iter()
            .take(1)
            .flat_map(|(_, secrets)| secrets)
            .filter(is_in_all)
            .map(|own| export(&own.name, &own.value))
            .collect();
        Ok(Self {
            common,
            files: files.into_iter().map(|(path, (_, plain))| (path, plain)).collect(),
            secret_names: launch.secrets.clone(),
            common_secrets: shared.clone() + &in_all_files,
            secrets: shared + &script::member_variables(members.into_iter(), true),
        })
    }

    /// Shell text that sets those for every retried job.
    pub fn common_variables(&self) -> String {
        self.common.iter().map(|own| export(&own.name, &own.value)).collect()
    }

    /// What differs for this run, weakest first. As at launch, `--sweep` beats an env file.
    pub fn changes(&self, run: &RunRecord) -> Vec<Assignment> {
        let differs = |own: &&Assignment| {
            !is_swept(run, &own.name)
                && run
                    .parameters
                    .iter()
                    .any(|(name, value)| *name == own.name && *value != own.value)
        };
        file_of(run, &self.files)
            .into_iter()
            .flatten()
            .filter(differs)
            .chain(&self.common)
            .cloned()
            .collect()
    }

    /// Makes listings show the new values.
    pub fn apply(&self, run: &mut RunRecord) {
        for Assignment { name, value, .. } in self.changes(run) {
            match run.parameters.iter_mut().find(|(own, _)| *own == name) {
                Some((_, old)) => {
                    let label = format!(" {} ", run.label).replacen(
                        &format!(" {name}={old} "),
                        &format!(" {name}={value} "),
                        1,
                    );
                    (run.label, *old) = (label[1..label.len() - 1].into(), value);
                }
                None => run.parameters.push((name, value)),
            }
        }
    }

    /// The lines to add to `members.sh`, given the `changes` of each member.
    pub fn additions(&self, changes: BTreeMap<u32, Vec<Assignment>>) -> String {
        let members = Vec::from_iter(changes.keys().map(u32::to_string)).join("|");
        // A launch that began with no secrets does not read them by itself.
        let secrets = (!self.secrets.is_empty()).then(|| {
            format!("case $TOW_MEMBER in {members})\n{};;\nesac\n", script::read_secrets(0))
        });
        script::member_variables(changes.into_iter(), false) + &secrets.unwrap_or_default()
    }

    /// The members' files as the database has them, for when a purge has taken some.
    pub fn member_files(
        &self,
        jobs: u32,
        runs: impl Iterator<Item = Result<RunRecord>>,
    ) -> Result<Vec<(String, String)>> {
        let mut failure = Ok(());
        let members =
            runs.filter_map(|run| run.map_err(|error| failure = Err(error)).ok()).map(|run| {
                let member = run.member();
                let assign = |(name, value): (String, String)| Assignment {
                    secret: value == MASK && self.secret_names.contains(&name),
                    name,
                    value,
                };
                (member, run.parameters.into_iter().map(assign).collect::<Vec<_>>())
            });
        let files = script::member_files(jobs, members).collect();
        failure.map(|()| files)
    }
}
