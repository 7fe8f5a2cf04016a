//! The body of a response, on its way to the client.

use std::pin::Pin;
use std::task::{Context, Poll};

use http_body_util::{Either, Full};
use hyper::body::{Body, Bytes, Frame, SizeHint};
use tokio::time::sleep;

use super::exchange::Exchange;
use crate::proxy::forward::pool::{BackendBody, Failure};
use crate::proxy::forward::stalls::Stall;

/// A smaller frame is copied, since it would keep a whole read buffer alive while it waits for the client.
const SMALL_FRAME: usize = 2 << 10;

/// Keeps its exchange running until the last byte has been sent.
pub struct ReplyBody {
    pub body: Either<BackendBody, Full<Bytes>>,
    pub exchange: Option<Exchange>,
    pub stall: Stall,
}

impl Body for ReplyBody {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let deadline = self.exchange.as_mut().and_then(|exchange| exchange.deadline.as_mut());
        if deadline.is_some_and(|deadline| deadline.as_mut().poll(context).is_ready()) {
            return Poll::Ready(Some(Err("the route's timeout has ended".into())));
        }
        let read = Pin::new(&mut self.body).poll_frame(context);
        if let Some((limit, timer)) = self.exchange.as_mut().and_then(|exchange| exchange.pause.as_mut()) {
            if read.is_ready() {
                *timer = None;
            } else if timer.get_or_insert_with(|| Box::pin(sleep(*limit))).as_mut().poll(context).is_ready() {
                return Poll::Ready(Some(Err("the backend has paused for longer than the route allows".into())));
            }
        }
        if let (Poll::Ready(Some(Ok(frame))), Some(exchange)) = (&read, &mut self.exchange) {
            exchange.note(|line| line.sent += frame.data_ref().map_or(0, Bytes::len) as u64);
        }
        let detach = |data: Bytes| if data.len() < SMALL_FRAME { Bytes::copy_from_slice(&data) } else { data };
        self.stall.observe(read).map_ok(|frame| frame.map_data(detach))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
