//! Tests in the light lab. Each has an API server, a tailnet and a release of its own.
#![allow(clippy::unwrap_used)]

mod access;
mod accidents;
mod availability;
mod azure;
mod backups;
mod certificates;
mod commands;
mod conditions;
mod config_maps;
mod control_server;
mod credentials;
mod devices;
mod direct;
mod doctor;
mod domains;
mod egress;
mod faults;
mod gateway;
mod gitops;
mod groups;
mod http;
mod identities;
mod install;
mod migration;
mod monitoring;
mod neighbours;
mod nginx;
mod released;
mod repository;
mod routers;
mod services;
#[path = "../support/mod.rs"]
mod support;
mod tailscale_services;
mod unreadable;
