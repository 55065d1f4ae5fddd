//! `profile`: py-spy samples the Python processes of running jobs on each node, and their traces become one.

mod trace;

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use futures_util::future::try_join_all;

use self::trace::{Process, Trace};
use super::Allocations;
use crate::api::Profile;
use crate::base::caller::Caller;
use crate::base::error::{Context, Error, Result};
use crate::base::shell::{self, quote};
use crate::base::{text, timing};
use crate::model::state::JobState;
use crate::script;

/// The exit status of `sample.sh`.
const NO_PY_SPY: u8 = 3;

/// By reason, the processes that could not be sampled.
type Failures = BTreeMap<String, Vec<String>>;

impl Allocations {
    /// Returns the trace's path.
    pub async fn profile(&self, request: Profile, caller: &Caller) -> Result<PathBuf> {
        let (name, seconds) = (&request.name, request.seconds);
        if !(1..=timing::LONGEST_PROFILE.as_secs()).contains(&seconds.into()) {
            let longest = text::duration(timing::LONGEST_PROFILE.as_secs().cast_signed());
            return Err(Error::usage(format!("a profile lasts from 1s to {longest}"))
                .hint("a few of the job's steps are enough, such as --duration 10s"));
        }
        let allocation = self.named(name)?;
        let path = caller.origin.resolve(&request.file.clone().unwrap_or_else(|| {
            let now = jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::system());
            format!("{name}-{}.trace.json", now.strftime("%Y%m%d-%H%M%S"))
        }));
        let unwritable = || format!("cannot write {}", path.display());
        let directory = path.parent().unwrap_or(Path::new("/"));
        // The trace is renamed into place, which would replace a link or a device.
        if path.symlink_metadata().is_ok_and(|old| !old.is_file())
            || path.ends_with("-")
            || !directory.is_dir()
        {
            return Err(Error::usage(unwritable())
                .hint("name an ordinary file, in a directory that exists"));
        }
        let mut fresh = tempfile::NamedTempFile::new_in(directory).context(unwritable())?;

        allocation.catch_up(caller).await?;
        let state = allocation.state();
        request.job_id.map(|id| state.job(Some(id))).transpose()?;
        let chosen = state.unfinished_jobs().filter(|job| {
            job.state > JobState::Pending && request.job_id.is_none_or(|id| id == job.id)
        });
        let job_dirs: String =
            chosen.map(|job| format!("[{}]=1 ", quote(&state.record.job_dir(job)))).collect();
        if job_dirs.is_empty() {
            let which = request
                .job_id
                .map_or(format!("no job of {name} is"), |id| format!("job {id} of {name} is not"));
            return Err(Error::new(format!("{which} running"))
                .hint(format!("`tow queue {name}` shows its jobs")));
        }
        let script = format!(
            "declare -A job_dirs=({job_dirs})\nseconds={seconds}\n{}{}",
            script::PROCESSES,
            include_str!("sample.sh")
        );
        caller.waiting(format!("Sampling for {}", text::duration(seconds.into())));
        let sample = async |(index, node): (u32, &String)| {
            let stream = allocation.open_on_node(index, shell::join(["open_script", &script]));
            let ended = stream.collect().await?;
            match ended.status {
                0 => {
                    caller.warn_all(ended.stderr.lines().map(|line| format!("{node}: {line}")));
                    Ok((node.clone(), ended.stdout))
                }
                NO_PY_SPY => Err(Error::new(format!(
                    "the job's environment on {node} has no py-spy"
                ))
                .hint(format!("install it, as with `tow exec {name} --all pip install py-spy`"))),
                _ => Err(Error::new(format!("cannot sample on {node}")).quoting(&ended.stderr)),
            }
        };
        let archives =
            caller.unless_gone(try_join_all((0..).zip(&state.record.nodes).map(sample))).await?;

        let joining = tokio::task::spawn_blocking(move || {
            join(&archives, BufWriter::new(&mut fresh)).map(|joined| (joined, fresh))
        });
        let ((count, failures), fresh) =
            joining.await.context(unwritable())?.context("cannot join the traces")?;
        let reasons = failures
            .iter()
            .map(|(reason, names)| format!("{}: {reason}", text::and_more(&names[0], names.len())));
        if count == 0 && failures.is_empty() {
            return Err(Error::new(format!("no job of {name} runs Python just now"))
                .hint(format!("`tow logs {name}` shows how far it has come")));
        } else if count == 0 {
            return Err(Error::new("py-spy could not sample any process")
                .details(reasons)
                .hint("docs/debugging.md says what to do where the node forbids it"));
        }
        caller.warn_all(reasons.map(|reason| format!("not sampled: {reason}")));
        fresh.persist(&path).context(unwritable())?;
        caller.note(format!(
            "Sampled {count} Python process{}. Open the trace at https://ui.perfetto.dev",
            if count == 1 { "" } else { "es" }
        ));
        Ok(path)
    }
}

/// Takes each node's name and archive, and returns how many processes the trace has.
fn join(archives: &[(String, Vec<u8>)], output: impl Write) -> io::Result<(u32, Failures)> {
    let (mut trace, mut failures) = (Trace::new(output)?, Failures::new());
    for (node, archive) in archives {
        let mut process = None;
        for entry in tar::Archive::new(flate2::read::GzDecoder::new(&archive[..])).entries()? {
            let entry = entry?;
            match (entry.path()?.extension().and_then(|own| own.to_str()), &process) {
                (Some("about"), _) => process = Process::parse(&first_line(entry)?, node),
                (Some("json"), Some(process)) => trace.add(process, entry)?,
                (Some("error"), Some(process)) => {
                    failures.entry(first_line(entry)?).or_default().push(process.name.clone());
                }
                _ => {}
            }
        }
    }
    let count = trace.processes;
    trace.finish().map(|()| (count, failures))
}

fn first_line(file: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.take(1000).read_to_end(&mut bytes)?;
    Ok(text::printable_line(text::decode_lossy(&bytes).lines().next().unwrap_or_default()))
}
