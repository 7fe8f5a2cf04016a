//! Backends that fail, close early, reply sloppily or have several endpoints.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use http_body_util::Full;
use hyper::client::conn::http2;
use hyper_util::rt::TokioExecutor;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpStream;

use super::Who::Member;
use super::*;

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

/// A Gateway whose one rule has these fields, and whose backend has these endpoints.
async fn to_endpoints(endpoints: &[SocketAddr], fields: &Value) -> Hosts {
    let mut hosts = Hosts::serving(&[]).await;
    hosts.backends.insert("a/app".to_owned(), endpoints.to_vec());
    let add = |route, (field, value): (&String, &Value)| with(route, &format!("/spec/rules/0/{field}"), value.clone());
    hosts.apply(&[
        gateway(&json!({})),
        fields.as_object().unwrap().iter().fold(route("site", &json!({}), "/", "app"), add),
    ]);
    hosts
}

async fn listen<F: Future<Output = ()> + Send + 'static>(
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        loop {
            let (socket, _) = listener.accept().await.unwrap();
            tokio::spawn(serve(socket));
        }
    });
    address
}

/// `answer` gets the connection's earlier requests and then the new one. None closes the connection.
async fn scripted(answer: impl Fn(&[String]) -> Option<String> + Send + Sync + 'static) -> SocketAddr {
    let answer = Arc::new(answer);
    listen(move |socket| {
        let answer = Arc::clone(&answer);
        async move {
            let (mut socket, mut requests) = (BufReader::new(socket), Vec::new());
            while let Some(request) = read_message(&mut socket).await {
                requests.push(request);
                let Some(reply) = answer(&requests) else { return };
                socket.write_all(reply.as_bytes()).await.unwrap();
            }
        }
    })
    .await
}

async fn read_message(socket: &mut (impl AsyncBufReadExt + Unpin)) -> Option<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        socket.read_line(&mut head).await.ok().filter(|length| *length > 0)?;
    }
    let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    socket.read_exact(&mut body).await.ok()?;
    Some(head + &String::from_utf8(body).unwrap())
}

/// An endpoint that answers with its name, over HTTP/1.1 or HTTP/2. Its reply to `/endless` never ends.
async fn named(name: &'static str) -> SocketAddr {
    listen(move |socket| async move {
        let answer = service_fn(move |request: Request<Incoming>| async move {
            let first =
                stream::iter([Ok::<_, Infallible>(Frame::data(Bytes::from(format!("{}\n", json!({"name": name})))))]);
            let rest = stream::pending().take(usize::from(request.uri().path() == "/endless"));
            Ok::<_, Infallible>(Response::new(StreamBody::new(first.chain(rest))))
        });
        let _ = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new())
            .serve_connection(TokioIo::new(socket), answer)
            .await;
    })
    .await
}

/// The socket keeps the port from other tests, and does not listen.
fn refusing() -> (SocketAddr, tokio::net::TcpSocket) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    (socket.local_addr().unwrap(), socket)
}

async fn post(hosts: &Hosts, body: &str) -> Answer {
    let request =
        format!("POST / HTTP/1.1\r\nHost: gw\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    send(hosts.connect(Member, "gw", 80, "").await, &request).await
}

async fn http2_client(hosts: &Hosts) -> http2::SendRequest<Full<Bytes>> {
    let socket = TokioIo::new(hosts.connect(Member, "gw", 80, "").await);
    let (sender, connection) = http2::handshake(TokioExecutor::new(), socket).await.unwrap();
    tokio::spawn(connection);
    sender
}

fn grpc(path: &str) -> Request<Full<Bytes>> {
    Request::post(format!("http://gw{path}")).header("content-type", "application/grpc").body("call".into()).unwrap()
}

async fn name_in(response: &mut Response<Incoming>) -> String {
    let data = response.frame().await.unwrap().unwrap().into_data().unwrap();
    serde_json::from_slice::<Value>(&data).unwrap()["name"].as_str().unwrap().to_owned()
}

fn failures(hosts: &Hosts) -> Vec<String> {
    hosts.by_name["gw"].routes.failing().into_iter().map(|one| one.error).collect()
}

#[tokio::test]
async fn grpc_calls_on_one_connection_are_spread_and_avoid_a_busy_endpoint() {
    let hosts = to_endpoints(&[named("one").await, named("two").await], &json!({})).await;
    let mut client = http2_client(&hosts).await;
    let mut names = async || {
        let mut names = Vec::new();
        for _ in 0..6 {
            let mut response = client.send_request(grpc("/a")).await.unwrap();
            names.push(name_in(&mut response).await);
            response.collect().await.unwrap();
        }
        names
    };
    assert_eq!(names().await.iter().filter(|name| *name == "one").count(), 3);
    let mut running = http2_client(&hosts).await.send_request(grpc("/endless")).await.unwrap();
    assert!(!names().await.contains(&name_in(&mut running).await));
}

#[tokio::test]
async fn a_request_goes_elsewhere_only_if_it_has_not_reached_its_endpoint() {
    let ((closed, _socket), got) = (refusing(), Arc::new(AtomicUsize::new(0)));
    let hosts =
        to_endpoints(&[closed, scripted(|all| all.last()?.ends_with("body").then(|| OK.into())).await], &json!({}))
            .await;
    for _ in 0..4 {
        assert_eq!(post(&hosts, "body").await.status, 200);
    }
    assert!(failures(&hosts).is_empty());

    // It crashes at each request, and is then skipped.
    let counter = Arc::clone(&got);
    let crashing = scripted(move |_| (counter.fetch_add(1, SeqCst) == usize::MAX).then(String::new)).await;
    let hosts = to_endpoints(&[crashing, named("good").await], &json!({})).await;
    let mut statuses = Vec::new();
    for _ in 0..6 {
        statuses.push(hosts.get(Member, "gw", "http://gw/").await.status);
    }
    assert_eq!((statuses.iter().filter(|status| **status == 502).count(), got.load(SeqCst)), (1, 1));
}

#[tokio::test]
async fn a_connection_that_closes_as_a_request_comes_causes_no_failure_and_no_second_effect() {
    // It closes each connection at its second request, as if its idle timer had just ended.
    let posts = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&posts);
    let closing = scripted(move |all| {
        counter.fetch_add(all.last()?.starts_with("POST").into(), SeqCst);
        (all.len() == 1).then(|| OK.into())
    });
    let hosts = to_endpoints(&[closing.await], &json!({})).await;
    hosts.expect(Member, &["gw http://gw/ 200"; 3]).await;
    // The connection's age is what this is about.
    tokio::time::sleep(Duration::from_millis(600)).await;
    assert_eq!((post(&hosts, "a").await.status, posts.load(SeqCst)), (200, 1));
    post(&hosts, "b").await;
    assert_eq!(posts.load(SeqCst), 2);
}

#[tokio::test]
async fn a_stream_that_the_backend_refuses_unread_is_sent_again_with_its_body() {
    let refusing_once = listen(async |socket| {
        let (mut connection, mut is_first) = (h2::server::handshake(socket).await.unwrap(), true);
        while let Some(Ok((request, mut reply))) = connection.accept().await {
            let refuses = std::mem::take(&mut is_first);
            tokio::spawn(async move {
                let body = request.into_body().data().await.unwrap().unwrap();
                if refuses {
                    return reply.send_reset(h2::Reason::REFUSED_STREAM);
                }
                reply.send_response(Response::new(()), false).unwrap().send_data(body, true).unwrap();
            });
        }
    });
    let hosts = to_endpoints(&[refusing_once.await], &json!({})).await;
    let response = http2_client(&hosts).await.send_request(grpc("/a")).await.unwrap();
    assert_eq!(response.collect().await.unwrap().to_bytes(), "call");
}

#[tokio::test]
async fn a_rule_retries_its_codes_with_the_whole_body_unless_that_is_large() {
    for (retry, status, length, expected) in [
        (json!({"codes": [503], "attempts": 2, "backoff": "1ms"}), 503, 65_536, (200, 3)),
        (json!({"codes": [503], "backoff": "1ms"}), 503, 10, (503, 2)),
        (json!({"codes": [503], "attempts": 2}), 500, 10, (500, 1)),
        (json!({"codes": [503], "attempts": 0}), 503, 10, (503, 1)),
        (json!({"codes": [503], "attempts": 2}), 503, 100_000, (503, 1)),
    ] {
        let (got, body) = (Arc::new(AtomicUsize::new(0)), "b".repeat(length));
        let (counter, whole) = (Arc::clone(&got), format!("\r\n\r\n{body}"));
        let flaky = scripted(move |all| {
            let status = if counter.fetch_add(1, SeqCst) < 2 { status } else { 200 };
            all.last()?.ends_with(&whole).then(|| OK.replace("200", &status.to_string()))
        });
        let hosts = to_endpoints(&[flaky.await], &json!({"retry": retry})).await;
        assert_eq!((post(&hosts, &body).await.status, got.load(SeqCst)), expected, "{retry}");
    }

    let silent = listen(async |_socket| std::future::pending().await).await;
    let fields = json!({"retry": {"attempts": 20}, "timeouts": {"backendRequest": "200ms"}});
    to_endpoints(&[silent, named("good").await], &fields).await.expect(Member, &["gw http://gw/ 200"; 2]).await;
}

#[tokio::test]
async fn a_session_keeps_its_endpoint_until_it_ends() {
    let endpoints = [named("one").await, named("two").await];
    let cookie = json!({"absoluteTimeout": "1h", "cookie": {"name": "s", "lifetimeType": "Permanent"}});
    let header = json!({"absoluteTimeout": "1h", "type": "Header", "header": {"name": "X-Session"}});
    for (settings, given, sent) in
        [(cookie, "set-cookie: s=", "Cookie: a=b; s="), (header, "x-session: ", "X-Session: ")]
    {
        let hosts = to_endpoints(&endpoints, &json!({"sessionPersistence": settings})).await;
        let first = hosts.get(Member, "gw", "https://gw.tail.test/").await;
        let value = first.head.split_once(given).unwrap().1.split([';', '\r']).next().unwrap();
        assert_eq!(first.head.contains("; path=/; httponly; max-age=3600; secure"), given.contains("cookie"));
        for _ in 0..4 {
            let next = hosts.get_with(Member, "gw", "http://gw/", &format!("{sent}{value}\r\n")).await;
            assert!(next.seen == first.seen && !next.head.contains(given), "{}", next.head);
        }
        for other in
            [format!("{}.1000", value.split('.').next().unwrap()), format!("0{}", &value[16..]), "é".to_owned()]
        {
            assert!(
                hosts.get_with(Member, "gw", "http://gw/", &format!("{sent}{other}\r\n")).await.head.contains(given)
            );
        }
    }
}

#[tokio::test]
async fn a_connection_that_a_client_has_authenticated_stays_that_clients() {
    let windows = || {
        scripted(|all| {
            let is_signed_in = all.iter().any(|request| request.contains("Authorization: Negotiate ada"));
            Some(OK.replace("200", if is_signed_in { "200" } else { "401" }))
        })
    };
    let hosts = to_endpoints(&[windows().await, windows().await], &json!({})).await;
    let mut ada = BufReader::new(hosts.connect(Member, "gw", 80, "").await);
    for header in ["Authorization: Negotiate ada\r\n", "", "", ""] {
        ada.write_all(format!("GET / HTTP/1.1\r\nHost: gw\r\n{header}\r\n").as_bytes()).await.unwrap();
        assert!(read_message(&mut ada).await.unwrap().starts_with("HTTP/1.1 200"));
        hosts.expect(Member, &["gw http://gw/ 401"; 3]).await;
    }
}

#[tokio::test]
async fn sloppy_reply_headers_are_cleaned_and_a_reply_that_is_not_http_is_reported() {
    for (headers, expected) in [
        ("A: b\r\n".repeat(500), "a: b"),
        ("X-Spaced : 1\r\n".to_owned(), "x-spaced: 1"),
        ("X-Folded: 1\r\n\t2\r\n".to_owned(), "x-folded: 1 2"),
        ("no colon\r\nX-After: 1\r\n".to_owned(), "x-after: 1"),
    ] {
        let sloppy = scripted(move |_| Some(OK.replace("Content", &format!("{headers}Content")))).await;
        let answer = to_endpoints(&[sloppy], &json!({})).await.get(Member, "gw", "http://gw/").await;
        assert!(answer.status == 200 && answer.head.contains(expected), "{}", answer.head);
    }

    let alert = scripted(|all| {
        Some(if all.last()?.starts_with("GET /good") { OK } else { "\x15\x03\x03\0\x02\x02\x32" }.into())
    });
    let hosts = to_endpoints(&[alert.await], &json!({})).await;
    hosts.expect(Member, &["gw http://gw/ 502"; 2]).await;
    assert!(failures(&hosts).is_empty());
    hosts.expect(Member, &["gw http://gw/ 502"]).await;
    assert!(failures(&hosts).concat().contains("sends no valid reply: invalid HTTP version"), "{:?}", failures(&hosts));
    hosts.expect(Member, &["gw http://gw/good 200"]).await;
    assert!(failures(&hosts).is_empty());
}

#[tokio::test]
async fn a_backend_that_connects_and_takes_no_request_is_not_reported_as_unreachable() {
    let refusing = listen(async |socket| {
        let mut connection = h2::server::handshake(socket).await.unwrap();
        while let Some(Ok((_, mut reply))) = connection.accept().await {
            reply.send_reset(h2::Reason::REFUSED_STREAM);
        }
    });
    let hosts = to_endpoints(&[refusing.await], &json!({})).await;
    for _ in 0..3 {
        http2_client(&hosts).await.send_request(grpc("/a")).await.unwrap();
    }
    assert!(failures(&hosts).concat().contains("sends no valid reply"), "{:?}", failures(&hosts));
}

#[tokio::test]
async fn an_early_refusal_reaches_a_client_that_is_still_sending() {
    let early = listen(async |mut socket| {
        socket.read_u8().await.unwrap();
        socket.write_all(OK.replace("200", "413").as_bytes()).await.unwrap();
    });
    let hosts = to_endpoints(&[early.await], &json!({})).await;
    for _ in 0..5 {
        assert_eq!(post(&hosts, &"b".repeat(4 << 20)).await.status, 413);
    }

    // The stream is not reset, so all of its body can be sent.
    let (client, connection) = h2::client::handshake(hosts.connect(Member, "gw", 80, "").await).await.unwrap();
    tokio::spawn(connection);
    let request = Request::post("http://gw/").body(()).unwrap();
    let (response, mut body) = client.ready().await.unwrap().send_request(request, false).unwrap();
    body.send_data(Bytes::from("start"), false).unwrap();
    assert_eq!(response.await.unwrap().status(), 413);
    for _ in 0..200 {
        body.reserve_capacity(16 << 10);
        let room = std::future::poll_fn(|context| body.poll_capacity(context)).await.unwrap().unwrap();
        body.send_data(Bytes::from(vec![0; room]), false).unwrap();
    }
}

#[tokio::test]
async fn a_client_that_stalls_gets_only_its_share_and_is_cut_off_in_a_full_pod() {
    let zeros = listen(async |mut socket| {
        let _ = socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await;
        let _ = tokio::io::copy(&mut tokio::io::repeat(0), &mut socket).await;
    });
    let hosts = to_endpoints(&[zeros.await], &json!({})).await;
    hosts.traffic.budget.set_available(8 << 20);
    let mut client = http2_client(&hosts).await;
    let mut get = || client.send_request(Request::get("http://gw/").body(Full::default()).unwrap());
    let mut stalled = Vec::new();
    for _ in 0..12 {
        stalled.push(get().await.unwrap());
    }
    let waiting = tokio::spawn(get());
    let mut other = BufReader::new(hosts.connect(Who::Admin, "gw", 80, "").await);
    other.write_all(b"GET / HTTP/1.1\r\nHost: gw\r\n\r\n").await.unwrap();
    assert!(read_message(&mut other).await.unwrap().starts_with("HTTP/1.1 200") && !waiting.is_finished());
    drop((other, stalled.pop()));
    let mut last = waiting.await.unwrap().unwrap();
    assert_eq!(last.status(), 200);

    hosts.traffic.budget.set_available(0);
    while last.frame().await.unwrap().is_ok() {}
}

#[tokio::test]
async fn unescaped_characters_reach_the_backend_escaped() {
    let hosts = Hosts::serving(&[gateway(&json!({})), route("site", &json!({}), "/", "app")]).await;
    let (raw, escaped) = (r#"/a`b?query=up{job="api"}<1"#, "/a%60b?query=up{job=%22api%22}%3C1");
    assert_eq!(hosts.get(Member, "gw", &format!("http://gw{raw}")).await.seen["target"], escaped);

    // The first request adds its path to HPACK's table, and the second takes it from there.
    let frame = |kind: u8, flags: u8, stream: u8, payload: &[u8]| {
        [&[0, 0, u8::try_from(payload.len()).unwrap(), kind, flags, 0, 0, 0, stream], payload].concat()
    };
    let mut huffman = Vec::new();
    httlib_huffman::encode(raw.as_bytes(), &mut huffman).unwrap();
    let start = [0x82, 0x86, 0x01, 2, b'g', b'w'];
    let first = [&start[..], &[0x44, 0x80 | u8::try_from(huffman.len()).unwrap()], &huffman].concat();
    let padded = [&[2, 0, 0, 0, 0, 1][..], &start, &[0x04, 2], b"/<", &[0, 0]].concat();
    let frames = [
        frame(4, 0, 0, &[]),
        frame(1, 5, 1, &first),
        frame(1, 5, 3, &[&start[..], &[0xbe]].concat()),
        frame(1, 0x2d, 5, &padded),
    ];
    let mut connection = hosts.connect(Member, "gw", 80, "").await;
    connection.write_all(&[b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(), frames.concat()].concat()).await.unwrap();
    let mut replies = Vec::new();
    while String::from_utf8_lossy(&replies).matches("a/app").count() < 3 {
        assert_ne!(connection.read_buf(&mut replies).await.unwrap(), 0);
    }
    hosts.received.lock().sort();
    assert_eq!(*hosts.received.lock(), ["/%3C", escaped, escaped, escaped].map(|target| format!("a/app {target}")));
}
