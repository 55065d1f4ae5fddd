//! The daemon's part in `--notify`: it sends what no batch script has.
//!
//! One task looks at the stored states of the work that notices wait for. It asks a site only when something is due, for
//! the marks that `script/sh/notify.sh` leaves. An end is due once no batch script is left that could send it.

mod news;
mod send;

use std::sync::Arc;

use self::news::{News, Standing};
use self::send::send;
use crate::base::error::{Result, catching_bugs};
use crate::base::timing;
use crate::store::notices::{Notice, StartNotice};
use crate::work::managed::Managed;
use crate::work::services::Services;

/// A notice is dropped after so many failures to send it, which take about a day.
const MOST_FAILURES: u32 = 150;

pub async fn send_notices(services: Arc<Services>, managed: Arc<Managed>) {
    loop {
        let all = services.notices.all(&services.paths);
        let all =
            all.inspect_err(|error| tracing::warn!("{}", error.summary())).unwrap_or_default();
        if all.is_empty() {
            services.notices.added.notified().await;
            continue;
        }
        for old in all.into_iter().filter(|own| own.due_at <= timing::now()) {
            let next = match catching_bugs(services.tend_notice(old.clone(), &managed)).await {
                Ok(next) => next,
                Err(error) => {
                    tracing::warn!("{:?} was not notified: {}", old.to, error.summary());
                    let (failures, due_at) =
                        (old.failures + 1, timing::now() + timing::notice_retry(old.failures));
                    (failures < MOST_FAILURES).then(|| Notice { failures, due_at, ..old.clone() })
                }
            };
            if next.as_ref() != Some(&old)
                && let Err(error) = services.notices.replace(&services.paths, &old.of, next)
            {
                // It would be sent again and again.
                tracing::warn!("no more notices are sent: {}", error.summary());
                services.notices.added.notified().await;
            }
        }
        tokio::time::sleep(timing::NOTICES).await;
    }
}

impl Services {
    /// Sends what is due of a notice. Returns the notice as it is to be kept, or `None` if it is done with.
    async fn tend_notice(&self, mut notice: Notice, managed: &Managed) -> Result<Option<Notice>> {
        let Some(news) = News::of(&notice.of, &self.store)? else { return Ok(None) };
        let now = timing::now();
        notice.start = match (&news.standing, notice.start) {
            (Standing::Ended(end), _) => {
                return send(&notice.to, &news, Some(end), managed).await.map(|()| None);
            }
            (Standing::Waiting, StartNotice::Undecided)
                if now - notice.launched_at >= timing::LONG_WAIT =>
            {
                StartNotice::Earned
            }
            (Standing::Waiting, start) => start,
            (Standing::Running, StartNotice::Earned) => {
                notice.due_at = now + if news.dirs.is_empty() { 0 } else { timing::SCRIPTS_NOTICE };
                StartNotice::Due
            }
            (Standing::Running, StartNotice::Due) => {
                send(&notice.to, &news, None, managed).await?;
                StartNotice::Settled
            }
            (Standing::Running, _) => StartNotice::Settled,
        };
        Ok(Some(notice))
    }
}
