//! A hold on a real site.

use std::sync::Arc;
use std::time::Instant;

use super::calls::{Hold, HoldFiles};
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::shell::{assign, quote};
use crate::model::slurm::job::{SlurmJob, SlurmState};
use crate::script::FORGET_SECRETS;
use crate::script::protocol::MAX_COUNT;
use crate::site::Site;
use crate::site::cluster::Cluster;
use crate::store::AllocationRecord;
use crate::work::placement::{Inquiry, Obstacle};

pub(super) struct Remote {
    pub site: Arc<Site>,
    pub caller: Caller,
    pub record: AllocationRecord,
}

impl Remote {
    /// A job that fits starts at Slurm's next round. Its journal tells of that sooner than a poll
    /// would, and costs the controller nothing.
    async fn after_start(&self) -> Option<SlurmJob> {
        let wait = format!(
            "exec 5<> <(:)\nfor _ in {{1..240}}; do\n\
             read -r -d '' lines <{}; [[ $lines != *' runner '* ]] || break; read -t 0.005 -u 5\ndone",
            quote(&self.record.hold_dir().journal())
        );
        self.site.job_after(&self.caller, &self.record.tag(), &wait).await
    }
}

impl Hold for Remote {
    fn cluster(&self) -> impl Cluster {
        self.site.cluster(&self.caller)
    }

    async fn find(&self, since: Instant, awaits_start: bool) -> Result<Option<SlurmJob>> {
        let mut found = match if awaits_start { self.after_start().await } else { None } {
            None => self.site.job(&self.caller, &self.record.tag(), since).await?,
            started => started,
        };
        if let Some(job) = &mut found
            && let SlurmState::Running { in_grace: true, ends_at: end @ None, .. } = &mut job.state
        {
            *end = self.site.end_of_grace(&self.caller, &job.id).await;
        }
        Ok(found)
    }

    async fn obstacle(&self, id: &str, why: &str) -> Result<Option<Obstacle>> {
        Ok(Inquiry::open(&self.site, &self.caller).await?.obstacle(id, why, &self.record.placement))
    }

    async fn files(&self, closing: Option<&[String]>) -> Result<HoldFiles> {
        let (hold, secrets) = (self.record.hold_dir(), closing.unwrap_or_default());
        let words: String = secrets.iter().map(|name| format!(" \"${{{name}?}}\"")).collect();
        let show = format!(
            "section secrets; (. jobs/[1-9]*/secrets && printf '%s\\0'{words}) 2>/dev/null"
        );
        let script = format!(
            "{}if cd \"$hold\"; then\n{}\n{}\nstat --cached=never events slurm.log &>/dev/null\n\
             section released; cat released 2>/dev/null; section log; tail -c 3000 slurm.log 2>/dev/null\n\
             section began; compgen -G 'jobs/*/ranks'\n\
             section written; compgen -G 'jobs/*/needs'; section cancelled; compgen -G 'jobs/*/cancelled'\n\
             section events; cat events && section whole && exit\nfi\n\
             ! is_absent \"$hold/events\" || section absent",
            assign("hold", hold.dir()),
            if secrets.is_empty() { "" } else { &show },
            if closing.is_some() { FORGET_SECRETS } else { "" },
        );
        let output = self.site.run(&self.caller, &script).await?;
        let values = output.text("secrets");
        let unreadable = || self.site.unreadable(hold.dir()).quoting(&output.stderr);
        let ids = |section| {
            let id = |path: &str| path.split('/').nth(1)?.parse().ok();
            let paths = output.text(section);
            paths.lines().filter_map(id).filter(|id| (1..MAX_COUNT).contains(id)).collect()
        };
        Ok(HoldFiles {
            written: ids("written"),
            cancelled: ids("cancelled"),
            journal: output.text("events"),
            unreadable: (!output.has("whole")).then(unreadable),
            is_absent: output.has("absent"),
            log: output.text("log"),
            has_begun: !output.text("began").is_empty(),
            is_released: output.text("released").trim() == "down",
            secrets: secrets
                .iter()
                .cloned()
                .zip(values.split_terminator('\0').map(String::from))
                .collect(),
        })
    }
}
