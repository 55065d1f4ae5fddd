//! What a launch keeps on a site: its record, its scripts, and its secrets.

use std::collections::BTreeSet;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use tokio::sync::mpsc;

use super::Managed;
use crate::base::caller::Caller;
use crate::base::error::{Context, Error, Result};
use crate::base::shell;
use crate::base::shell::quote;
use crate::model::filter::RunFilter;
use crate::script;
use crate::script::{FORGET_SECRETS, layout};
use crate::site::Site;
use crate::store::{LaunchRecord, PlacedStage, RunRecord, SiteKey};

/// A longer file is streamed, since a script is copied several times on its way.
const INLINE_BYTES: usize = 1 << 20;

/// A command that writes a file with builtins alone, so that no secret shows in a process list.
pub fn put(path: &str, text: &str) -> String {
    format!("printf %s {} >{} || exit\n", quote(text), quote(path))
}

/// A command that writes a task's secrets. The name is fresh, since a host may remember the last one's removal.
pub fn put_secrets(task: usize, text: &str) -> String {
    let name = format!("jobs/{task}/secrets-{}", jiff::Timestamp::now().as_microsecond());
    format!("old=(jobs/{task}/secrets-*)\n{}rm -f \"${{old[@]}}\"\n", put(&name, text))
}

/// Returns a command for the directory `dir` that gives the file `name` these contents in one step.
async fn stage_file(
    site: &Site,
    (dir, name): (&str, &str),
    mut pieces: impl Iterator<Item = Result<String>>,
    caller: &Caller,
) -> Result<String> {
    let (fresh, mut text) =
        (format!("{name}.{}", crate::base::paths::random_hex(8)), String::new());
    let rename = format!("mv -f {fresh} {name} || exit\n");
    while text.len() < INLINE_BYTES {
        match pieces.next() {
            Some(piece) => text += &piece?,
            None => return Ok(put(&fresh, &text) + &rename),
        }
    }
    let (chunks, input) = mpsc::channel(2);
    let compress = async move {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        for piece in [Ok(text)].into_iter().chain(pieces) {
            encoder.write_all(piece?.as_bytes()).context("cannot compress")?;
            if encoder.get_ref().len() > 32 << 10 {
                let _ = chunks.send(std::mem::take(encoder.get_mut()).into()).await;
            }
        }
        let _ = chunks.send(encoder.finish().context("cannot compress")?.into()).await;
        Ok::<_, Error>(())
    };
    let script = format!("umask 077 && mkdir -p {0} && cd {0} && gzip -d >{fresh}", quote(dir));
    let (output, ()) = tokio::try_join!(site.pool.feed(caller, &script, input), compress)?;
    output.or(|| site.unwritable(dir)).map(|_| rename)
}

/// Returns a command for the directory `dir` that runs these, however many they are.
pub async fn stage_script(
    site: &Site,
    dir: &str,
    commands: impl Iterator<Item = String>,
    caller: &Caller,
) -> Result<String> {
    let staged = stage_file(site, (dir, "staged.sh"), commands.map(Ok), caller).await?;
    Ok(staged + ". ./staged.sh && rm staged.sh || exit\n")
}

impl Managed {
    /// Makes the launch's directory, and runs `more` in it. `runs` are all that the site has of it.
    pub(super) async fn write_launch_dir(
        &self,
        site: &Site,
        launch: &LaunchRecord,
        runs: impl Iterator<Item = Result<RunRecord>>,
        more: &str,
        caller: &Caller,
    ) -> Result<()> {
        let target = launch.target(&site.name);
        let dir = launch.dir(target);
        let mut script = format!(
            "umask 077 && mkdir -p {0} && cd {0} && mkdir -p states slurm jobs/{{0..{1}}} || exit\n",
            quote(&dir),
            launch.stages.len() - 1
        );
        let last_shard = (launch.jobs - 1) / layout::SHARD;
        if last_shard > 0 && launch.pool.is_none() {
            script += &format!("mkdir -p states/more/{{1..{last_shard}}} || exit\n");
        }
        for (name, stage) in target.scripts() {
            // Another computer's sbatch may be reading the last one.
            let text = stage.blueprint.managed(&launch.token, &dir, launch.first, &stage.task);
            script += &stage_file(site, (&dir, &name), [Ok(text)].into_iter(), caller).await?;
        }
        if let Some((_, run)) = target.stages[0].task.as_member() {
            script +=
                &stage_file(site, (&dir, "run.sh"), [Ok(run.into())].into_iter(), caller).await?;
        }
        let snapshots: String = target.snapshots().iter().map(|name| format!("{name}\n")).collect();
        let head =
            serde_json::json!({"format": script::FORMAT, "site": site.name, "launch": launch})
                .to_string();
        let (mut count, mut by_shard) = (0, vec![0; last_shard as usize + 1]);
        let runs = runs.map(|run| {
            let run = run?;
            count += 1;
            by_shard[(run.member() / layout::SHARD) as usize] += 1;
            let json = serde_json::to_string(&run).context("cannot encode a job")?;
            Ok(if count == 1 { json } else { format!(",{json}") })
        });
        let opening = format!("{},\"runs\":[", &head[..head.len() - 1]);
        let record = [Ok(opening)].into_iter().chain(runs).chain([Ok("]}".into())]);
        script += &stage_file(site, (&dir, "launch.json"), record, caller).await?;
        let counts: String =
            [count].iter().chain(&by_shard).map(|count| format!("{count}\n")).collect();
        let listing =
            |stage: &PlacedStage| stage.blueprint.mounts.listing(stage.placement.image.is_some());
        let mounted: String = target.stages.iter().map(listing).collect();
        script.extend((!mounted.is_empty()).then(|| put("mounted", &mounted)));
        // Another computer's retry may have listed one that is not on record here.
        script += &format!("printf %s {} >>snapshots || exit\n", quote(&snapshots));
        script += &put("expected", &counts);
        site.run(caller, &(script + more)).await?.or(|| site.unwritable(&dir)).map(drop)
    }

    /// Removes the secrets of the launches that have ended on the site. The jobs do this themselves, unless
    /// Slurm ends the last one.
    pub(super) async fn forget_secrets(
        &self,
        site: &Site,
        key: &SiteKey,
        launches: BTreeSet<u32>,
        caller: &Caller,
    ) -> Result<()> {
        let (store, mut dirs) = (&self.services.store, Vec::new());
        let busy = store.launch_ids(&RunFilter::default().on(key).unfinished())?;
        // One that has been cleaned meanwhile has no directory.
        for launch in launches.difference(&busy).filter_map(|id| store.launch(*id).ok()) {
            // A pool's workers may be started again.
            if launch.secrets.is_empty() || launch.version().is_some() {
                continue;
            }
            // Another computer needs them for a job that it is moving, or still holds back.
            let mut runs = store.each_run(&RunFilter::launch(&launch).on(key))?.flatten();
            if !runs.any(|run| run.is_foreign && !run.has_begun) {
                dirs.push(launch.dir(launch.target(&key.name)));
            }
        }
        if !dirs.is_empty() {
            site.run(
                caller,
                &format!(
                    "for dir in {}; do (cd \"$dir\" && {FORGET_SECRETS}); done",
                    shell::join(dirs)
                ),
            )
            .await?;
        }
        Ok(())
    }
}
