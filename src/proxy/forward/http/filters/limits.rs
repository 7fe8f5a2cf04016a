//! Limits the size of a request's body, and the number of a client's requests.

use hyper::body::Body;

use super::{Original, Outgoing};
use crate::model::filter::RateLimit;
use crate::proxy::forward::http::exchange::Exchange;
use crate::proxy::forward::http::reply::Refusal;

pub fn of_body(bytes: u64, request: &mut Outgoing) -> Result<(), Refusal> {
    request.body.limit(bytes);
    if request.body.size_hint().lower() > bytes { Err(Refusal::BodyTooLarge) } else { Ok(()) }
}

pub fn of_rate(
    limit: &RateLimit,
    Original { session, matched, .. }: Original,
    exchange: &mut Exchange,
) -> Result<(), Refusal> {
    let (client, source) = (session.client.new.client.ip(), &matched.active.route.source);
    if !limit.exempt.iter().any(|range| range.contains(&client)) {
        exchange.running = Some(session.client.host.rates.admit(source, limit, client).ok_or(Refusal::RateLimited)?);
    }
    Ok(())
}
