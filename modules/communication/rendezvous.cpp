/// Shares NCCL's id over TCP. Rank 0 listens on the first free one of a few ports, and the other
/// ranks try each port in turn. Rank 0 sends first, so an unrelated server on one of those ports is
/// sent nothing. There are three messages, each of a fixed size:
///
/// 1. Rank 0 sends the greeting.
/// 2. The other rank sends the greeting and its rank.
/// 3. Rank 0 sends the id.
#include <fcntl.h>

#include <algorithm>
#include <boost/asio/cancel_after.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "modules/communication/launcher.hpp"
#include "modules/support/text.hpp"

import tenure.core;

namespace tenure::launch {
namespace {

namespace asio = boost::asio;
using namespace std::chrono_literals;
using asio::ip::tcp;
using Clock = std::chrono::steady_clock;
using NetworkError = boost::system::system_error;

constexpr const char* loopback = "127.0.0.1";
constexpr int ports = 8;
/// The time limit for one step of an exchange, so that a silent peer delays nobody for long.
constexpr auto patience = 2s;

/// The last character is the protocol's version.
constexpr std::uint64_t magic = 0x316572756e655400;

struct Greeting {
  std::uint64_t protocol = 0;
  std::uint64_t token = 0;

  bool operator==(const Greeting&) const = default;
};

struct Answer {
  Greeting greeting;
  std::int64_t rank = 0;
};

int port_of(const Job& job, int attempt) {
  return job.port + ports <= 65535 ? job.port + 1 + attempt : job.port - 1 - attempt;
}

std::string where(const Job& job) {
  const int first = port_of(job, 0);
  const int last = port_of(job, ports - 1);
  return text("ports {} to {} of {}", std::min(first, last), std::max(first, last),
              job.host.empty() ? "this machine's loopback address" : "'" + job.host + "'");
}

/// Opens a close-on-exec socket. A program that this process starts would inherit Asio's own
/// sockets, and keep the port in use.
int open_socket(tcp protocol) {
  const int made = socket(protocol.family(), SOCK_STREAM | SOCK_CLOEXEC, 0);
  return made >= 0 ? made : throw NetworkError(errno, boost::system::system_category());
}

void rethrow(const std::exception_ptr& error) {
  if (error) std::rethrow_exception(error);
}

void run(asio::io_context& io, Clock::time_point deadline, const std::stop_token& stop) {
  const std::stop_callback on_stop(stop, [&io] { io.stop(); });
  io.run_until(deadline);
}

/// Returns a listener for each address family that the machine has, all on the same port.
std::vector<tcp::acceptor> listen_for(asio::io_context& io, const Job& job) {
  std::vector<asio::ip::address> addresses{asio::ip::address_v4::any(),
                                           asio::ip::address_v6::any()};
  if (job.host.empty()) addresses = {asio::ip::make_address(loopback)};
  boost::system::error_code error;
  for (int attempt = 0; attempt < ports; ++attempt) {
    std::vector<tcp::acceptor> listeners;
    error = {};
    for (const asio::ip::address& address : addresses) {
      try {
        const tcp::endpoint endpoint(address, static_cast<std::uint16_t>(port_of(job, attempt)));
        tcp::acceptor listener(io, endpoint.protocol(), open_socket(endpoint.protocol()));
        listener.set_option(tcp::acceptor::reuse_address(true));
        if (address.is_v6()) listener.set_option(asio::ip::v6_only(true));
        listener.bind(endpoint);
        listener.listen();
        listeners.push_back(std::move(listener));
      } catch (const NetworkError& failure) {
        if (error != asio::error::address_in_use) error = failure.code();
      }
    }
    if (!listeners.empty() && error != asio::error::address_in_use) return listeners;
  }
  throw Unavailable(
      text("start a communicator: rank 0 can listen on none of {}: {}; choose another MASTER_PORT",
           where(job), error.message()));
}

[[noreturn]] void report_missing(const Job& job, const std::set<std::int64_t>& missing) {
  constexpr int most_named = 16;
  std::string names;
  int named = 0;
  for (auto rank = missing.begin(); rank != missing.end() && named < most_named; ++rank, ++named) {
    names += text("{}{}", named == 0 ? "" : ", ", *rank);
  }
  throw Unavailable(text(
      "start a communicator: {} of {} ranks did not reach {} within start_timeout: {}{}. Check "
      "that they have started, with the same MASTER_PORT{}",
      missing.size(), job.size, where(job), names, std::ssize(missing) > named ? " and more" : "",
      job.host.empty()
          ? ". If some are on other machines, set LOCAL_WORLD_SIZE to the number of "
            "ranks on this one"
          : " and a MASTER_ADDR that names this machine, and that no firewall blocks those ports"));
}

void serve(const Job& job, std::span<const std::byte> id, Clock::time_point deadline,
           const std::stop_token& stop) {
  constexpr int most_callers = 128;
  const Greeting greeting{.protocol = magic, .token = job.token};
  std::set<std::int64_t> missing;
  for (int rank = 1; rank < job.size; ++rank) missing.insert(missing.end(), rank);
  asio::io_context io;
  std::vector<tcp::acceptor> listeners = listen_for(io, job);
  const auto greet_callers = [&](tcp::acceptor& listener) -> asio::awaitable<void> {
    while (!missing.empty()) {
      try {
        tcp::socket caller = co_await listener.async_accept();
        fcntl(caller.native_handle(), F_SETFD, FD_CLOEXEC);
        asio::write(caller, asio::buffer(&greeting, sizeof greeting));
        Answer answer;
        co_await asio::async_read(caller, asio::buffer(&answer, sizeof answer),
                                  asio::cancel_after(patience));
        // A rank whose id was lost on the way may come again.
        if (answer.greeting != greeting || answer.rank <= 0 || answer.rank >= job.size) continue;
        asio::write(caller, asio::buffer(id.data(), id.size()));
        missing.erase(answer.rank);
      } catch (const NetworkError&) {  // NOLINT(bugprone-empty-catch): a real rank tries again.
      }
    }
    io.stop();
  };
  for (tcp::acceptor& listener : listeners) {
    for (int i = 0; i < most_callers; ++i) asio::co_spawn(io, greet_callers(listener), rethrow);
  }
  run(io, deadline, stop);
  if (!missing.empty()) report_missing(job, missing);
}

/// Fetches the id from `endpoint`. Returns false if this job's rank 0 does not answer there.
asio::awaitable<bool> ask(const Job& job, tcp::endpoint endpoint, std::span<std::byte> id) try {
  tcp::socket socket(co_await asio::this_coro::executor, endpoint.protocol(),
                     open_socket(endpoint.protocol()));
  co_await socket.async_connect(endpoint, asio::cancel_after(patience));
  Answer answer{.greeting = {}, .rank = job.rank};
  co_await asio::async_read(socket, asio::buffer(&answer.greeting, sizeof answer.greeting),
                            asio::cancel_after(patience));
  if (answer.greeting != Greeting{.protocol = magic, .token = job.token}) co_return false;
  asio::write(socket, asio::buffer(&answer, sizeof answer));
  co_await asio::async_read(socket, asio::buffer(id.data(), id.size()));
  co_return true;
} catch (const NetworkError&) {
  co_return false;
}

void fetch(const Job& job, std::span<std::byte> id, Clock::time_point deadline,
           const std::stop_token& stop) {
  bool resolved = false;
  bool found = false;
  asio::io_context io;
  const auto search = [&]() -> asio::awaitable<void> {
    for (auto pause = 5ms;; pause = std::min(2 * pause, 250ms)) {
      // A machine that is still starting may get its name later.
      boost::system::error_code unknown;
      const auto hosts = tcp::resolver(io).resolve(job.host.empty() ? loopback : job.host, "0",
                                                   tcp::resolver::numeric_service, unknown);
      resolved |= !unknown;
      for (int attempt = 0; attempt < ports; ++attempt) {
        for (tcp::endpoint endpoint : hosts) {
          endpoint.port(static_cast<std::uint16_t>(port_of(job, attempt)));
          found = co_await ask(job, endpoint, id);
          if (found) co_return;
        }
      }
      asio::steady_timer timer(io, pause);
      co_await timer.async_wait();
    }
  };
  asio::co_spawn(io, search(), rethrow);
  run(io, deadline, stop);
  if (found) return;
  throw Unavailable(text(
      "start a communicator: rank {} did not find rank 0 on {} within start_timeout{}. Check that "
      "it has started, that MASTER_ADDR names its machine, and that all ranks have the same "
      "MASTER_PORT and number of ranks",
      job.rank, where(job), resolved ? "" : ", since no machine has that name"));
}

}  // namespace

void share_id(const Job& job, std::span<std::byte> id, Clock::time_point deadline,
              const std::stop_token& stop) try {
  job.rank == 0 ? serve(job, id, deadline, stop) : fetch(job, id, deadline, stop);
} catch (const NetworkError& error) {
  throw Unavailable(text("start a communicator: {}", error.code().message()));
}

}  // namespace tenure::launch
