//! Answers `check`.

use futures_util::future::join_all;

use super::Daemon;
use crate::api::{self, Report};
use crate::base::caller::{Caller, Event};
use crate::base::error::Result;
use crate::site::read_settings;
use crate::work::check;

impl Daemon {
    pub async fn check(&self, request: api::Check, caller: &Caller) -> Result<Vec<Report>> {
        let services = self.services();
        let settings = read_settings(&services.paths, caller)?;
        let only: Vec<&str> = request.sites.iter().map(String::as_str).collect();
        let sites = services.sites.list(caller, &settings, &only)?;
        let checks = sites.iter().map(async |listed| {
            let report = check::check(listed, &request, &settings, &services.paths, caller).await;
            caller.send(Event::Report(serde_json::json!(report)));
            report
        });
        let reports = join_all(checks).await;
        // Work whose login was refused does not try again by itself, and the check may have logged in.
        join_all(self.allocations.all().iter().map(|allocation| allocation.retry())).await;
        self.managed.retry_sites();
        Ok(reports)
    }
}
