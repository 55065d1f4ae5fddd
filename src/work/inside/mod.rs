//! Ways into a running job, managed or not, and into a login node: sessions and forwarded ports.
//!
//! `way` finds where a job runs at this moment. A session asks once; a forward asks again whenever its
//! last answer stops working, and so follows a job through requeues.

mod attach;
mod forward;
mod route;
mod way;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

pub use attach::Ticket;

use crate::site::relay::Relays;
use crate::work::managed::Managed;
use crate::work::services::Services;

pub struct Inside {
    services: Arc<Services>,
    managed: Arc<Managed>,
    relays: Arc<Relays>,
    tickets: Mutex<HashMap<String, Ticket>>,
    forwards: Mutex<Vec<forward::Entry>>,
}

impl Inside {
    /// Opens the stored forwards again.
    pub fn resume(services: Arc<Services>, managed: Arc<Managed>) -> Arc<Self> {
        let inside = Arc::new(Self {
            services,
            managed,
            relays: Arc::default(),
            tickets: Mutex::default(),
            forwards: Mutex::default(),
        });
        inside.resume_forwards();
        inside
    }
}
