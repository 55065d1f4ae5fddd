//! A `Cluster` that is Slurm's commands and the shared storage, on a login node.

use std::collections::{BTreeSet, HashSet};

use super::cluster::*;
use super::jobs::{squeue, squeue_as};
use super::{Site, States};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::{self, quote};
use crate::base::timing;
use crate::model::slurm::job::{self, SlurmJob, is_silence};
use crate::script::protocol::state_file::RunKey;
use crate::script::{AS_TYPED, layout};
use crate::ssh::transport::Output;

/// With more names than this, all the user's jobs are listed.
const MOST_NAMES: usize = 200;

pub struct Slurm<'a> {
    site: &'a Site,
    caller: &'a Caller,
}

impl Site {
    pub fn cluster<'a>(&'a self, caller: &'a Caller) -> Slurm<'a> {
        Slurm { site: self, caller }
    }
}

impl Submission {
    fn receipt(&self) -> String {
        match self.purpose {
            Purpose::Hold { .. } => layout::Hold::at(&self.dir).receipt(),
            Purpose::Managed => layout::Launch(&self.dir).receipt(&self.tag),
        }
    }
}

/// A job's row without its name, and then a tab and this field.
fn format_with(field: &str) -> String {
    format!("{}\t,{field}:0", job::FORMAT.trim_start_matches("Name:0|,"))
}

/// Some releases print the script's arguments after its path.
fn is_command_of(command: &str, tag: &str) -> bool {
    command.contains(&format!("/.{tag}"))
}

impl Slurm<'_> {
    async fn run(&self, script: &str) -> Result<Output> {
        self.site.run(self.caller, script).await
    }

    /// `output` is that of a script that did not get as far as an id.
    fn failure(&self, output: &Output, dir: &str) -> Answer {
        let (name, stderr) = (&self.site.name, &output.stderr);
        let unprepared =
            |error| Answer::Refused(Refusal { reason: RefusalReason::Unprepared, error });
        if output.has("taken") {
            let error = Error::new("another computer has just started it");
            unprepared(error.hint("run the command again to use its nodes"))
        } else if !output.has("sbatch") {
            unprepared(self.site.unwritable(dir).quoting(stderr))
        } else if output.status == 0 || stderr.is_empty() || is_silence(stderr) {
            Answer::Lost(
                Error::no_answer(format!("sbatch on {name} gave no clear answer")).quoting(stderr),
            )
        } else {
            match self.site.refusal(stderr) {
                own if own.reason == RefusalReason::TooMany => Answer::Refused(own),
                own => Answer::Complaint(own),
            }
        }
    }
}

impl Cluster for Slurm<'_> {
    async fn submit(&self, order: &Order<'_>) -> Answer {
        let Order { submission, prepare, arguments, typed_in } = order;
        let as_typed = typed_in.map(|_| shell::assign("as_typed", AS_TYPED)).unwrap_or_default();
        let script = format!(
            "({prepare}) && cd {} || exit\n[[ -n $tow_interactive ]] || section plain-profile\nsection sbatch\n{as_typed}{}submit {}",
            quote(typed_in.unwrap_or(&submission.dir)),
            include_str!("submit.sh"),
            shell::join([&submission.receipt()].into_iter().chain(*arguments))
        );
        // The job gets the profile as it is now.
        let output = match self.site.pool.run_fresh(self.caller, &script, timing::CALL).await {
            Ok(output) => output,
            Err(error) => return Answer::Lost(error),
        };
        let Some(id) = job::submitted_id(&output.text("sbatch")) else {
            return self.failure(&output, &submission.dir);
        };
        if output.has("plain-profile") {
            self.caller.warn(format!(
                "an interactive login on {} failed or took over 15 s, so the job has only what your profile sets for scripts",
                self.site.name
            ));
        }
        Answer::Accepted(id)
    }

    async fn list(&self, tags: &BTreeSet<String>) -> Result<Vec<SlurmJob>> {
        let (scripts, names): (Vec<&str>, Vec<&str>) =
            tags.iter().map(String::as_str).partition(|tag| tag.ends_with(SCRIPT_SUFFIX));
        let (all, mut script) = ("--array --user=\"$UID\"", String::from("true"));
        if names.len() > MOST_NAMES {
            script = squeue(all);
        } else if !names.is_empty() {
            script = squeue(&format!("{all} --name={}", quote(&names.join(","))));
        }
        if !scripts.is_empty() {
            script +=
                &format!(" && section scripts && {}", squeue_as(all, &format_with("Command")));
        }
        let output = self.site.answered(self.run(&script).await?)?;
        let (mut jobs, by_path) = (job::parse(&output.text("")), output.text("scripts"));
        for (row, command) in by_path.lines().filter_map(|line| line.split_once('\t')) {
            let tag = scripts.iter().find(|tag| is_command_of(command, tag));
            jobs.extend(tag.into_iter().flat_map(|tag| job::parse(&format!("{tag}|{row}"))));
        }
        jobs.retain(|job| !job.may_be_refused());
        Ok(jobs.into_iter().filter_map(SlurmJob::leading).collect())
    }

    /// Ids are used again after a controller loses its state, so the job's directory must match too.
    async fn look_up(&self, of: &Submission, id: &str) -> Result<Lookup> {
        let is_script = of.tag.ends_with(SCRIPT_SUFFIX);
        let format = format_with(if is_script { "Command" } else { "WorkDir" });
        let output =
            self.run(&squeue_as(&format!("--array --jobs={}", quote(id)), &format)).await?;
        if output.stderr.contains("Invalid job id") {
            return Ok(Lookup::Forgotten);
        }
        let text = self.site.answered(output)?.text("");
        let rows: Vec<_> = text.lines().filter_map(|line| line.split_once('\t')).collect();
        let ours = rows.iter().filter(|(_, path)| match is_script {
            true => is_command_of(path, &of.tag),
            false => job::is_same_dir(path, &of.dir),
        });
        let jobs = ours.flat_map(|(line, _)| job::parse(&format!("|{line}")));
        Ok(match jobs.filter_map(SlurmJob::leading).collect::<Vec<_>>() {
            _ if rows.is_empty() => Lookup::Silent,
            jobs if jobs.is_empty() => Lookup::Forgotten,
            jobs => Lookup::Found(jobs),
        })
    }

    async fn read_receipt(&self, of: &Submission) -> Result<Option<String>> {
        let output = self.run(&format!("read_optional {}", quote(&of.receipt()))).await?;
        Ok(job::submitted_id(&output.or(|| self.site.unreadable(&of.dir))?.text("")))
    }

    async fn write_receipt(&self, of: &Submission, id: &str) -> Result<()> {
        self.run(&format!("umask 077; echo {} >{}", quote(id), quote(&of.receipt())))
            .await
            .map(drop)
    }

    /// It cancels by name, since a name, unlike an id, is never another job's.
    async fn void(&self, of: &Submission) -> Result<()> {
        let (file, word, failure) = match of.purpose {
            Purpose::Hold { leaving, released } => (
                layout::Hold::at(&of.dir).released(),
                if released { "down" } else { "stop" },
                if leaving { "2>/dev/null" } else { "|| exit" },
            ),
            Purpose::Managed => (layout::Launch(&of.dir).void(&of.tag), "", "|| exit"),
        };
        let tag = quote(&of.tag);
        let cancel = match of.tag.ends_with(SCRIPT_SUFFIX) {
            true => format!(
                "rows=$(squeue --noheader --all --user=\"$UID\" --format='%F %o') || exit\n\
                 grep -F /.{tag} <<<\"$rows\" | cut -d' ' -f1 | sort -u | xargs -r scancel --quiet"
            ),
            false => format!("scancel --quiet --user=\"$UID\" --name={tag}"),
        };
        let script = format!(
            "{}(umask 077; mkdir -p \"${{file%/*}}\" && printf %s '{word}' >\"$file\") {failure}\n{cancel}",
            shell::assign("file", &file)
        );
        self.site.answered(self.run(&script).await?).map(drop)
    }

    async fn begun(&self, of: &Submission) -> Result<Option<HashSet<RunKey>>> {
        if of.purpose == Purpose::Managed {
            return match self.site.read_states(self.caller, &[&of.dir]).await?.remove(0) {
                States::Listed(files) => Ok(Some(files.into_keys().collect())),
                States::Absent => Ok(None),
                States::Unreadable(error) => Err(error),
            };
        }
        // A hold that was voided before it was written has only the file `released`.
        let script = format!(
            "{}is_absent \"$hold\" && section gone && exit\ncd \"$hold\" || exit\nstat --cached=never events &>/dev/null\n\
             events=$(read_optional events) || exit\n[[ -n $events || -e released ]] || section gone\n\
             if [[ $events == *' up '* ]] || compgen -G 'jobs/*/ranks'; then section begun; fi",
            shell::assign("hold", &of.dir)
        );
        let output = self.run(&script).await?.or(|| self.site.unreadable(&of.dir))?;
        Ok((!output.has("gone"))
            .then(|| output.has("begun").then(RunKey::default).into_iter().collect()))
    }

    async fn grant(&self, of: &Submission, first: &str) -> Result<bool> {
        let output = self.run(&crate::script::grant_race(&of.dir, first)).await?;
        Ok(output.or(|| self.site.unwritable(&of.dir))?.has("passed"))
    }

    async fn control(&self, control: Control, ids: &[String]) -> Result<()> {
        let ids = shell::join(ids);
        let words = match control {
            Control::Cancel => {
                return self
                    .site
                    .answered(self.run(&format!("scancel --quiet {ids}")).await?)
                    .map(drop);
            }
            Control::Hold => "hold \"$id\"",
            Control::Release => "release \"$id\"",
            Control::Relaunch => {
                tokio::time::sleep(timing::FAILED_LAUNCH).await;
                "release \"$id\""
            }
            // Before 23.02, slurmd skips the prolog of a job that returns to its node early and just after
            // another job has ended. With PrologFlags, that ends it.
            Control::Hasten if self.site.may_skip_prolog(self.caller).await? => {
                return Ok(());
            }
            Control::Hasten => {
                tokio::time::sleep(timing::REVOKED).await;
                "update JobId=\"$id\" StartTime=now"
            }
        };
        // A complaint about one job, which may just have ended, is no failure.
        let output = self.run(&format!("for id in {ids}; do scontrol {words}; done")).await?;
        if is_silence(&output.stderr) { self.site.answered(output).map(drop) } else { Ok(()) }
    }
}
