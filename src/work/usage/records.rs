//! Reads the nodes' records from the login nodes, with one call for many.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use indexmap::IndexSet;

use super::Subject;
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::shell::quote;
use crate::model::usage::Record;
use crate::script::protocol::{ranks, usage};
use crate::site::Site;
use crate::ssh::transport::Output;
use crate::store::SiteKey;
use crate::work::services::Services;

const READ_AT_ONCE: usize = 500;

/// How much of a record is wanted. Each has the totals.
#[derive(Clone, Copy)]
pub enum Detail {
    Last,
    /// About twenty lines.
    Outline,
    All,
}

/// One subject's records.
#[derive(Default)]
pub struct Found {
    /// The time on its site.
    pub now: i64,
    pub records: Vec<Record>,
}

impl Subject {
    /// Shell text that shows its records. It finds them by a listing, since NFS remembers a name that was missing.
    fn call(&self, detail: Detail) -> String {
        let detail = match detail {
            _ if self.window.is_some() => "all",
            Detail::Last => "last",
            Detail::Outline => "outline",
            Detail::All => "all",
        };
        let (dir, ranks) =
            (quote(&self.dir), quote(self.ranks_file.as_deref().unwrap_or_default()));
        let holds = if self.has_holds { "/hold-*" } else { "" };
        let attempt = self.attempt.map_or("*".into(), |attempt| attempt.to_string());
        format!("show_records {detail} {dir} {ranks} {dir}{holds}/usage-{attempt}-*\n")
    }

    fn take(&self, output: &Output) -> Vec<Record> {
        let places = ranks::places(&output.text("places"));
        let mut records = Vec::new();
        for (name, bytes) in output.sections() {
            let Some(key @ (_, node)) = usage::parse_name(name) else { continue };
            let mut record = usage::parse(&String::from_utf8_lossy(bytes));
            if let Some((from, to)) = self.window {
                record = record.between(from, to);
            }
            match places.get(&node) {
                None if !places.is_empty() => continue,
                Some(positions) if !positions.is_empty() => record.keep_gpus(positions),
                _ => {}
            }
            records.push((key, record));
        }
        records.sort_by_key(|(key, _)| *key);
        records.into_iter().map(|(_, record)| record).collect()
    }
}

impl Services {
    /// For each subject, in order. A site that takes longer than `limit` has failed.
    pub(super) async fn read_records(
        &self,
        subjects: &[Subject],
        detail: Detail,
        limit: std::time::Duration,
        caller: &Caller,
    ) -> Vec<Result<Found>> {
        let mut by_site = BTreeMap::<&SiteKey, Vec<_>>::new();
        for (at, subject) in subjects.iter().enumerate() {
            by_site.entry(&subject.site).or_default().push((at, subject));
        }
        let reading = by_site.iter().map(async |(key, own)| {
            let (mut all, mut failure) = (Vec::new(), None);
            for some in own.chunks(READ_AT_ONCE) {
                let subjects = Vec::from_iter(some.iter().map(|(_, subject)| *subject));
                let found = crate::site::within(limit, async {
                    failure.clone().map_or(Ok(()), Err)?;
                    let site = self.sites.get(caller, &key.file, &key.name)?;
                    read(&site, &subjects, detail, caller).await
                });
                let found = found.await.unwrap_or_else(|error| {
                    failure = Some(error.clone());
                    some.iter().map(|_| Err(error.clone())).collect()
                });
                all.extend(some.iter().map(|(at, _)| *at).zip(found));
            }
            all
        });
        BTreeMap::from_iter(join_all(reading).await.into_iter().flatten()).into_values().collect()
    }
}

async fn read(
    site: &Site,
    subjects: &[&Subject],
    detail: Detail,
    caller: &Caller,
) -> Result<Vec<Result<Found>>> {
    // The members of a pool share their workers' records.
    let mut calls = IndexSet::new();
    let places = Vec::from_iter(subjects.iter().map(|own| calls.insert_full(own.call(detail)).0));
    let functions = concat!(include_str!("../../script/sh/files.sh"), include_str!("records.sh"));
    let output = site.run(caller, &(functions.to_string() + &String::from_iter(calls))).await?;
    let now = output.text("now").parse().ok().filter(|now| crate::base::timing::is_time(*now));
    let parts = Vec::from_iter(output.parts(&["work"]));
    let found = |(subject, at): (&&Subject, usize)| {
        let part = parts.get(at).filter(|part| part.has("read")).zip(now);
        let (part, now) = part.ok_or_else(|| site.unreadable(&subject.dir))?;
        Ok(Found { now, records: subject.take(part) })
    };
    Ok(subjects.iter().zip(places).map(found).collect())
}
