//! Reads a Slurm job's own output files from the login node, by offsets.

use std::time::Instant;

use super::{Named, explanation, view};
use crate::api::{SlurmJobView, SlurmLogs};
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::shell::quote;
use crate::base::timing;
use crate::model::slurm::details::JobDetails;
use crate::site::Site;
use crate::work::logs::{REDRAWS, REDRAWS_NOTE, Tail};
use crate::work::services::Services;

/// The most that one call fetches of a file.
const BUDGET: usize = Tail::MOST;

struct OutputFile {
    path: String,
    /// `None` until it has been found.
    offset: Option<u64>,
}

impl OutputFile {
    /// Shows what is new, and returns whether there was any.
    async fn show(&mut self, site: &Site, tail: u32, caller: &Caller) -> Result<bool> {
        let mut has_grown = false;
        loop {
            let script = format!(
                "{REDRAWS}{}read_output {BUDGET} {tail} '{}' {}",
                include_str!("outputs.sh"),
                self.offset.map(|offset| offset.to_string()).unwrap_or_default(),
                quote(&self.path)
            );
            let output = site.run(caller, &script).await?.or(|| site.unreadable(&self.path))?;
            let Ok(start) = output.text("file").trim().parse::<u64>() else { return Ok(has_grown) };
            if output.has("tail") {
                let found = Tail::parse(&output.text("tail"), output.bytes("text"));
                if found.starts_late {
                    caller.note(format!("Showing the last {tail} lines; --tail 0 shows all."));
                } else if found.lacks_redraws {
                    caller.note(REDRAWS_NOTE);
                }
                caller.log(&found.text).await?;
                (self.offset, has_grown) = (Some(found.offset as u64), !found.text.is_empty());
                continue;
            }
            let bytes = output.bytes("bytes");
            caller.log(bytes).await?;
            self.offset = Some(start.saturating_add(bytes.len() as u64));
            has_grown |= !bytes.is_empty();
            if bytes.len() < BUDGET {
                return Ok(has_grown);
            }
        }
    }
}

impl Services {
    /// Returns the job as it stands at the end.
    pub async fn slurm_logs(&self, request: SlurmLogs, caller: &Caller) -> Result<SlurmJobView> {
        let named = self.slurm_job_as_such(&request.job, caller).await?;
        let (site, mut job) = (&named.site, named.one()?.clone());
        if !job.is_batch {
            return Err(Error::new(format!("{named} has no output file"))
                .hint("srun or salloc made it, so its output goes to their terminal"));
        }
        let (mut files, began) = (Vec::new(), Instant::now());
        let (mut asked_at, mut grew_at) = (began, began);
        loop {
            let last = job.status().is_final() || !request.follow;
            let why = explanation(&job).filter(|_| !last);
            caller.waiting(why.map(|why| format!("Job {named} waits: {why}")).unwrap_or_default());
            // A file that is looked for too early may stay hidden.
            if files.is_empty() && (job.started_at.is_some() || job.restarts > 0) {
                files = output_files(&named, &job, caller)?;
            }
            for file in &mut files {
                match file.show(site, request.tail, caller).await {
                    Ok(true) => grew_at = Instant::now(),
                    Err(error) if last || error.kind != Kind::NoAnswer => return Err(error),
                    _ => {}
                }
            }
            if last {
                warn_of_missing(&files, &named, &job, caller);
                return Ok(view(site, &job));
            }
            caller.pause(timing::log_poll(grew_at.elapsed()) * 4).await?;
            if asked_at.elapsed() >= timing::jobs_poll(began.elapsed(), true) {
                asked_at = Instant::now();
                match site.job_details(caller, &named.id).await {
                    Err(error) if error.kind == Kind::NoAnswer => {}
                    // Slurm forgets a job within minutes of its end, perhaps while this computer slept.
                    Err(error) => {
                        for file in &mut files {
                            file.show(site, request.tail, caller).await?;
                        }
                        return Err(error);
                    }
                    Ok(mut found) => {
                        let before = std::mem::replace(&mut job, found.swap_remove(0));
                        // After a requeue, a file that is named for its node is another.
                        if job.state == "RUNNING" && job.output_files() != before.output_files() {
                            files.clear();
                        }
                    }
                }
            }
        }
    }
}

fn output_files(named: &Named, job: &JobDetails, caller: &Caller) -> Result<Vec<OutputFile>> {
    let paths = job.output_files();
    match &paths[..] {
        [] => {
            return Err(Error::new(format!("{named} sends its output to /dev/null"))
                .hint(format!("`tow jobs logs --status {named}` shows its state")));
        }
        [output, errors] => caller.note(format!("Showing {output}, and the errors in {errors}.")),
        _ => {}
    }
    Ok(paths.into_iter().map(|path| OutputFile { path, offset: None }).collect())
}

fn warn_of_missing(files: &[OutputFile], named: &Named, job: &JobDetails, caller: &Caller) {
    for OutputFile { path, .. } in files.iter().filter(|file| file.offset.is_none()) {
        caller.warn(match job.outputs {
            Some(_) => format!("{path} is not on the login node"),
            None => format!(
                "{path} is not there, and Slurm has forgotten the job's --output; `tow ssh {} ls {}` lists its directory",
                named.site.name,
                quote(&job.workdir)
            ),
        });
    }
}
